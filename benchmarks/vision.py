"""Fine-tune a vision model on a file of captions: does its export give them in transformers, and did the plan hold?"""

import argparse
import json
import tempfile
from pathlib import Path

from common import homespun

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captions", type=Path, help="chats of one question and one answer, with typed content")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--pixels", type=int, default=512 * 512)
    parser.add_argument("--epochs", type=int, default=12)
    args = parser.parse_args()
    settings = {"model": args.model, "data": args.captions.resolve(), "image_max_pixels": args.pixels}
    settings |= {"epochs": args.epochs, "batch_size": 4, "lr": 2e-3, "eval_every": 0}
    with tempfile.TemporaryDirectory() as folder:
        plan, _ = homespun("plan", folder, **settings)
        result, peak = homespun("train", folder, **settings)
        print(f"Loss {result['val_loss']:.4f} after {result['seconds']:.0f} s.", flush=True)
        print(f"Peak {peak / 1e9:.2f} GB, planned {plan['peak_bytes'] / 1e9:.2f} GB.", flush=True)
        homespun("export", folder, run=result["name"], out_path="out")

        import transformers
        from PIL import Image

        model = transformers.AutoModelForImageTextToText.from_pretrained(Path(folder, "out"))
        processor = transformers.AutoProcessor.from_pretrained(Path(folder, "out"))
        rows, right = [json.loads(line) for line in args.captions.read_text().splitlines()], 0
        for row in rows:
            text = processor.apply_chat_template(row["messages"][:1], add_generation_prompt=True)
            images = [Image.open(args.captions.parent / name) for name in row["images"]]
            inputs = processor(text=text, images=images, return_tensors="pt")
            ids = model.generate(**inputs, max_new_tokens=60, do_sample=False)[0, inputs["input_ids"].shape[1] :]
            caption = processor.decode(ids, skip_special_tokens=True).strip()
            right += caption == row["messages"][1]["content"][0]["text"]
            print(f"  {row['images']}: {caption}", flush=True)
        print(f"{right} of {len(rows)} captions are exact.")
