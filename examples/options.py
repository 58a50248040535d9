"""The command line that the examples share."""

import argparse
import os

# Once it sees CUDA, transformers looks for kernels on the Hub. The examples need no network.
os.environ.setdefault("USE_HUB_KERNELS", "NO")


def parse_options(description, *, bert=False, published="google-bert/bert-base-uncased"):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--stock", action="store_true", help="leave ddpfix out, to see the original error")
    if bert:
        parser.add_argument(
            "--pretrained",
            type=_folder,
            metavar="NAME_OR_FOLDER",
            help=f"a model such as {published} (default: a tiny one with random weights)",
        )
    return parser.parse_args()


def _folder(name):
    if os.path.isdir(name):
        return name
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["config.json", "vocab.txt", "model.safetensors"])
    except Exception as error:
        raise argparse.ArgumentTypeError(f"{name} is no folder, and the Hub says: {error}") from error
