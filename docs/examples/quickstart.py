"""Train a classifier on scikit-learn's bundled digits, with a log, a plot and checkpoints.

python docs/examples/quickstart.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

from hookfit import accuracy, fit
from hookfit_checkpoint import Checkpoint
from hookfit_schedulers import OneCycle

images, labels = load_digits(return_X_y=True)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))

state = fit(
    model,
    (images / 16, labels),
    batch_size=32,
    val=0.2,
    epochs=20,
    metrics={"acc": accuracy},
    log_every_steps=5,
    plugins=["csv", "plot", OneCycle(max_lr=0.01), Checkpoint(monitor="val/loss")],
)

print(f"Validation accuracy {state.history[-1]['val/acc']:.1%}")
print(f"The log, the curves and the best weights are in {state.run_dir}")
