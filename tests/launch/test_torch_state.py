def test_nothing_of_a_trial_slows_the_next(forked):
    code = """
    import torch
    torch._dynamo.config.recompile_limit = 2
    def train(run, x):
        assert not torch.is_anomaly_enabled() and torch.get_num_threads() == 1
        torch.autograd.set_detect_anomaly(True)
        torch.set_num_threads(2)
        model = torch.nn.Linear(2, 3 + run.trial.number)
        torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(torch.ones(2))
        return x
    """
    forked.write(code, trials=4, max_failures=1).launch(env={"OMP_NUM_THREADS": "1"})
    assert forked.states() == {"COMPLETE": 4}
