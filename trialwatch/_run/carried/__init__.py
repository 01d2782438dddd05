"""What a loop carries from epoch to epoch without naming it: a running best, a scheduler, a count.

When the loop begins, `Carried` notes all that its variables lead to. A checkpoint holds what has
changed since. On resuming, the function has built the same objects again, and the changes are made
to them. What could not be saved comes back as `LostOnResuming`, and using that starts the trial
over. So a resumed trial is the undisturbed one, or is trained again.
"""
