"""A job in Lightning's Trainer, as its "Speed Up Model Training" guide advises, and with no progress bar."""

from typing import Any

import lightning
import torch

from benchmarks.speed.comparison.jobs import Job, end_epoch, from_arguments


class Module(lightning.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model, self.job = job.model, job

    def training_step(self, batch: Any) -> torch.Tensor:
        first, *others = self.model(*batch).values()
        loss = sum(others, first)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.job.make_optimizer(self.parameters())

    def on_train_start(self) -> None:
        self.job.announce()

    def on_train_epoch_end(self) -> None:
        end_epoch(self.current_epoch + 1)


def main() -> None:
    job, args = from_arguments()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=args.epochs,
        precision="bf16-mixed" if args.precision == "bf16" else "32-true",
        default_root_dir=args.output,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(job), job.batches)


if __name__ == "__main__":
    main()
