"""Homespun's scores on an ARC-Easy file against lm-eval's, which runs its own task on transformers with that file."""

import argparse
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

import homespun

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    ours = homespun.eval(args.model, args.questions, device="cpu")
    print(
        f"Homespun: {ours.acc * ours.questions:.0f} and {ours.acc_norm * ours.questions:.0f} of {ours.questions}",
        flush=True,
    )
    task = load_yaml(Path(lm_eval.__file__).parent / "tasks/arc/arc_easy.yaml")
    task |= {
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(args.questions)}},
    }
    task |= {"training_split": None, "validation_split": None}
    model = {"pretrained": args.model, "dtype": "float32"}
    results = lm_eval.simple_evaluate(
        "hf", model, tasks=[task], device="cpu", batch_size=16, task_manager=TaskManager(include_defaults=False)
    )
    acc, acc_norm = (results["results"]["arc_easy"][f"{key},none"] * ours.questions for key in ("acc", "acc_norm"))
    print(f"lm-eval: {acc:.0f} and {acc_norm:.0f}")
