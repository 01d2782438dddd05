"""A Hydra app with a nested config: studies/hydra.yaml."""

import logging

import hydra
import torch
from digits_data import network, train_epoch, validate
from omegaconf import DictConfig


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(config: DictConfig) -> None:
    torch.manual_seed(config.seed)
    model = network(config.model.width)
    optimizer = hydra.utils.instantiate(config.optimizer, model.parameters())
    for epoch in range(config.epochs):
        train_epoch(model, optimizer)
        logging.info("epoch=%d val/loss=%f val/acc=%f", epoch, *validate(model))


if __name__ == "__main__":
    main()
