import subprocess
import sys

import pytest

SCRIPT = """
import collections, torch, trialwatch
Sample = collections.namedtuple("Sample", "x")

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 3
    def __getitem__(self, index):
        return Sample(index)

def train(run):
    loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="spawn")
    return sum(batch.x.item() for batch in loader if isinstance(batch, Sample))

study = dict(name="s", direction="min", trials=1, max_failures=1, objective=%s)
print(trialwatch.search(study).best_value)
"""


@pytest.mark.parametrize("objective", ["train", "'script.py:train'"])
@pytest.mark.slow
def test_a_scripts_dataset_reaches_spawned_loaders(tmp_path, objective):
    (tmp_path / "script.py").write_text(SCRIPT % objective)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "3.0\n", done.stderr
