"""One model with a table, trained by Lightning or by Trainer. As a program, it is killed in its fourth epoch."""

import os
import signal
import sys
from pathlib import Path

import torch

import paramd
import paramd.torch
from twins import IDS, ROWS, Net, random_like, weights

EPOCHS, BATCHES = 5, 4
# It comes between two checkpoints, so the cluster is ahead of the last one.
FATAL_STEP = 3 * BATCHES + 2
SETTINGS = {"lr": 0.1, "eps": 1e-3}
# Each batch has every id, so that lazy and dense optimizers agree.
DATA = [
    {"ids": torch.arange(IDS), "labels": random_like(torch.empty(IDS), seed)}
    for seed in range(BATCHES)
]


class Model(Net):
    def __init__(self, client):
        if client:
            table = paramd.torch.Embedding.from_pretrained(
                client, "t", ROWS, optimizer=paramd.AdamW(**SETTINGS)
            )
        else:
            table = torch.nn.Embedding.from_pretrained(ROWS.clone(), freeze=False)
        super().__init__(table)

    def forward(self, ids, labels):
        return {"loss": (super().forward(ids.flatten()) - labels.flatten()).square().mean()}


def optimizer_of(client, model):
    if client:
        optimizer = paramd.torch.Optimizer(client, model, paramd.AdamW(**SETTINGS), resume=False)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **SETTINGS)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def score(epoch):
    """The second epoch is the best, so its checkpoint comes from before the kill."""
    return abs(epoch - 2.0)


def lightning(directory, on_paramd, resumes=False, dies=False):
    import lightning as framework
    from lightning.pytorch.callbacks import ModelCheckpoint

    client = paramd.Client() if on_paramd else None

    class Module(framework.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(client)

        def training_step(self, batch):
            if dies and self.global_step == FATAL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log(
                "score",
                score(self.current_epoch + 1) + self.model(**batch)["loss"] / 100,
                batch_size=1,
            )

        def configure_optimizers(self):
            optimizer, scheduler = optimizer_of(client, self.model)
            return [optimizer], [scheduler]

    best = ModelCheckpoint(directory, monitor="score")
    last = ModelCheckpoint(directory, filename="newest", enable_version_counter=False)
    fitter = framework.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        callbacks=[best, last],
        gradient_clip_val=0.5,
        accumulate_grad_batches=1,
        logger=False,
        enable_progress_bar=False,
    )
    module, batches = Module(), torch.utils.data.DataLoader(DATA)
    fitter.fit(module, batches, batches, ckpt_path=directory / "newest.ckpt" if resumes else None)
    found = {"last": weights(module.model)}
    fitter.validate(module, batches, ckpt_path="best", verbose=False)
    return found | {
        "best": weights(module.model),
        "loaded": weights(Module.load_from_checkpoint(best.best_model_path).model),
    }


def trainer(directory, on_paramd, resumes=False, dies=False):
    import transformers

    client = paramd.Client() if on_paramd else None
    model, found = Model(client), {}

    class Watcher(transformers.TrainerCallback):
        def on_step_begin(self, _, state, *__, **___):
            if dies and state.global_step == FATAL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)

        def on_epoch_end(self, *_, **__):
            found["last"] = weights(model)

    arguments = transformers.TrainingArguments(
        directory,
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=1,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        metric_for_best_model="score",
        greater_is_better=False,
        max_grad_norm=0.5,
        report_to="none",
        disable_tqdm=True,
    )

    class Fitter(transformers.Trainer):
        def evaluate(self, *given, **named):
            return super().evaluate(*given, **named) | {"eval_score": score(self.state.epoch)}

    fitter = Fitter(
        model,
        arguments,
        train_dataset=DATA,
        eval_dataset=DATA,
        optimizers=optimizer_of(client, model),
        callbacks=[Watcher()],
    )
    fitter.train(resume_from_checkpoint=resumes)
    return found | {"best": weights(model)}


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), on_paramd=True, dies=True)
