"""Peak memory that `load_checkpoint` adds to a built bert-base, in copies of its weights.

Each format is loaded in a new process. "resident" is the rise of the peak resident size, in which the
pages of a mapped file count in full. "private" leaves those out, since the system can drop them at any
time; it is sampled. Linux only.
"""

import re
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from pytorch_pretrained_bert import BertConfig, BertForMaskedLM
from safetensors.torch import save_model

from ddpfix import load_checkpoint


def build():
    return BertForMaskedLM(BertConfig(30522))


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(path):
    model = build()
    size = sum(parameter.nbytes for parameter in model.parameters())
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
    resident_before, private_samples, start = status("VmRSS"), [status("RssAnon")], time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load_checkpoint, model, path)
        while not loading.done():
            private_samples.append(status("RssAnon"))
            time.sleep(0.002)
    loading.result()
    resident, seconds = (status("VmHWM") - resident_before) / size, time.perf_counter() - start
    private = (max(private_samples) - private_samples[0]) / size
    print(f"{path.name:<28}{resident:9.3f}{private:9.3f}{seconds:9.1f}")


def write_formats(folder):
    model = build()
    weights = model.state_dict()
    moments = [{"exp_avg": p.detach().clone(), "exp_avg_sq": p.detach().clone()} for p in model.parameters()]
    training = {"model": weights, "optimizer": {"state": dict(enumerate(moments))}}
    save_model(model, str(folder / "safetensors"))
    for name, content in ("", weights), (" with Adam's state", training):
        torch.save(content, folder / f"zip{name}")
        torch.save(content, folder / f"pre-zip{name}", _use_new_zipfile_serialization=False)
    with tarfile.open(folder / "tar.gz", "w:gz", compresslevel=0) as archive:
        archive.add(folder / "pre-zip", "pytorch_model.bin")


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_formats(Path(folder))
        print(f"load_checkpoint into bert-base, torch {torch.__version__}. Target: under one copy.")
        print(f"{'format':<28}{'resident':>9}{'private':>9}{'seconds':>9}", flush=True)
        for path in sorted(Path(folder).iterdir()):
            subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    measure(Path(sys.argv[1])) if sys.argv[1:] else main()
