"""A variational autoencoder whose loss is a sum, in two named parts.

    python docs/examples/vae.py

`reduction="sum"` keeps the gradient of the sum. The records show the loss and each part per image.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from hookfit import Output, fit


class VAE(nn.Module):
    def __init__(self, latent=8):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 128), nn.ReLU(), nn.Linear(128, 64))

    def forward(self, images):
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance


def negative_elbo(model, batch):
    (images,) = batch
    logits, mean, log_variance = model(images)
    rebuild = F.binary_cross_entropy_with_logits(logits, images, reduction="sum")
    kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
    return Output(rebuild + kl, logs={"rebuild": rebuild, "kl": kl}, reduction="sum")


def train(model, images, val_images, epochs):
    return fit(
        model,
        images,
        forward=negative_elbo,
        optimizer=torch.optim.Adam(model.parameters(), lr=3e-3),
        val=val_images,
        batch_size=64,
        epochs=epochs,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    state = train(VAE(), images[:1500], images[1500:], arguments.epochs)
    print(f"Negative ELBO: {state.history[-1]['val/loss']:.1f} nats an image")


if __name__ == "__main__":
    main()
