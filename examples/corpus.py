"""A few sentences, and a BERT's configuration and vocabulary for them."""

import json
import re
from pathlib import Path

import torch

SENTENCES = [
    "the capital of france is paris.",
    "where did you leave the keys?",
    "after the rain, the streets were quiet.",
    "is the museum open on sunday?",
    "she plays the piano every morning.",
    "well, can you hear the music?",
    "the train was late, so we walked.",
    "who wrote this letter?",
    "water turns to ice in winter.",
    "how far is the river from here?",
    "he opened the door, and the dog ran out.",
    "do they sell bread at the market?",
    "the children are playing in the garden.",
    "sorry, what time is it?",
    "if you are tired, go to bed.",
    "why is the sky blue?",
]


def words_of(sentence):
    return re.findall(r"\[MASK]|\w+|[.,?]", sentence)


class Vocabulary:
    """Whole words only, which is all that these sentences need."""

    def __init__(self, folder=None):
        if folder:
            self.words = Path(folder, "vocab.txt").read_text(encoding="utf-8").splitlines()
        else:
            special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
            self.words = special + sorted(set(words_of(" ".join(SENTENCES))))
        self.ids = {word: index for index, word in enumerate(self.words)}

    def encode(self, sentences):
        """(input_ids, attention_mask), padded to the longest."""
        rows = [["[CLS]", *words_of(sentence), "[SEP]"] for sentence in sentences]
        rows = [torch.tensor([self.ids.get(word, self.ids["[UNK]"]) for word in row]) for row in rows]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=self.ids["[PAD]"])
        return ids, (ids != self.ids["[PAD]"]).long()

    def encode_masked(self, sentences, *, ignored):
        """(input_ids, attention_mask, labels), with each sentence's last word hidden."""
        ids, mask = self.encode(sentences)
        hidden = torch.arange(ids.shape[1]) == mask.sum(1, keepdim=True) - 3
        return ids.masked_fill(hidden, self.ids["[MASK]"]), mask, ids.masked_fill(~hidden, ignored)


def bert_settings(folder=None):
    """Dropout is off, so that runs on different numbers of GPUs can be compared."""
    if folder:
        settings = json.loads(Path(folder, "config.json").read_text())
    else:
        settings = {
            "vocab_size": len(Vocabulary().words),
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "intermediate_size": 64,
            "max_position_embeddings": 32,
        }
    return {**settings, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
