"""Fine-tunes an encoder to route tickets, with the Trainer. Only the callback is Trainshed's.

trainshed run train.py -- --data ../text-classifier/tickets.csv
python train.py --data ../text-classifier/tickets.csv
"""

import argparse
import csv
import random
from pathlib import Path

import torch
import transformers

import trainshed.transformers


def accuracy(predictions):
    return {"accuracy": (predictions.predictions.argmax(axis=1) == predictions.label_ids).mean()}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, required=True, help="a CSV file of text and team")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()

    transformers.set_seed(0)
    with args.data.open(encoding="utf-8", newline="") as file:
        tickets = list(csv.DictReader(file))
    random.shuffle(tickets)
    teams = sorted({ticket["team"] for ticket in tickets})
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    rows = [
        {**tokenizer(ticket["text"], truncation=True), "label": teams.index(ticket["team"])}
        for ticket in tickets
    ]
    held_out = len(rows) // 4

    trainer = transformers.Trainer(
        model=transformers.AutoModelForSequenceClassification.from_pretrained(
            args.model, id2label=dict(enumerate(teams))
        ),
        args=transformers.TrainingArguments(
            output_dir="router",
            num_train_epochs=args.epochs,
            learning_rate=args.lr,
            per_device_train_batch_size=8,
            logging_steps=1,
            eval_strategy="epoch",
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
            disable_tqdm=True,
            report_to="none",
        ),
        train_dataset=rows[held_out:],
        eval_dataset=rows[:held_out],
        processing_class=tokenizer,
        compute_metrics=accuracy,
        callbacks=[trainshed.transformers.Callback()],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
