import os
import sys
import time
from pathlib import Path

import data
from ruamel.yaml import YAML

config = YAML().load(Path(sys.argv[1]))
saved = Path(os.environ["TRIALWATCH_DIRECTORY"], "checkpoint.pt")
first = int(saved.read_text()) if "--resume" in sys.argv else 0
for epoch in range(first, config["epochs"]):
    if epoch == 2 and config["lr"] == 0.125 and "PAUSE" in os.environ:
        time.sleep(600)
    print(f"epoch={epoch} val/loss={data.FLOOR + config['lr'] / 2**epoch}")
    saved.write_text(str(epoch + 1))
saved.with_name("model.pt").write_text(f"trained with {config['lr']}")
