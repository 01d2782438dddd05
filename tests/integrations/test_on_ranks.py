import pytest

from tests.support import ROOT

LIGHTNING = """
import os, lightning, torch
from trialwatch.integrations.lightning import WatchCallback

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        if os.path.exists("kill") and (self.current_epoch, self.global_rank) == (2, 1):
            os.remove("kill")
            os.kill(os.getpid(), 9)
        return self.linear(batch).square().mean()
    def validation_step(self, batch):
        self.log("val/loss", self.linear(batch).square().mean(), sync_dist=True)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

def train(run, x):
    data = torch.utils.data.DataLoader(torch.arange(16.0).view(8, 2), 2)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=4, callbacks=[WatchCallback(run)], **quiet
    )
    trainer.fit(Module(), data, data)
"""
TRANSFORMERS = f"""
import os, sys
sys.modules["sklearn"] = None  # Transformers would import it, for a fifth of each rank's time
import transformers
sys.path.insert(0, {str(ROOT)!r})
from tests.integrations.test_transformers import trainer_for

class Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **parts):
        if os.path.exists("kill") and (state.global_step, args.process_index) == (5, 1):
            os.remove("kill")
            os.kill(os.getpid(), 9)

def train(run, x):
    trainer, watch = trainer_for(run, run.directory, num_train_epochs=4, save_strategy="epoch")
    assert trainer.args.world_size == 2
    trainer.add_callback(Kill())
    trainer.train(resume_from_checkpoint=watch.checkpoint)
"""
# The second trial is the first again, but for its kill.
TWICE = """
once = train
def train(run, x):
    import torch
    torch.manual_seed(0)
    if run.uid.startswith("0001") and not run.rank and not os.path.exists("armed"):
        open("armed", "w").close(), open("kill", "w").close()
    once(run, x)
"""


@pytest.mark.parametrize("code", [LIGHTNING, TRANSFORMERS], ids=["lightning", "transformers"])
@pytest.mark.slow
def test_two_ranks_resume(forked, code):
    said = forked.write(code + TWICE, ranks=2, trials=2, checkpoint_every=1).launch().stderr
    calm, killed = forked.trials()
    assert "goes on" in said and "starts over" not in said
    assert len(calm.intermediate_values) == 4
    assert killed.intermediate_values == calm.intermediate_values


@pytest.mark.slow
def test_lightning_may_not_start_processes_of_its_own(forked):
    said = forked.write(LIGHTNING).launch(status=1).stderr
    assert "devices=1" in said and "`ranks`" in said and forked.states() == {"FAIL": 1}
