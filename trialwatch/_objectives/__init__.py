"""What a trial runs. Each kind gives one `Outcome`."""
