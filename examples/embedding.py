"""The pretrained model that the embedding server and its trainer share. Needs torch and transformers."""

import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(torch.nn.Module):
    """`source` is a name on the Hugging Face hub, or a folder."""

    def __init__(self, source: str = MODEL) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(source)
        self.encoder = AutoModel.from_pretrained(source)
        self.eval()

    def forward(self, sentences: list[str]) -> torch.Tensor:
        """A unit vector for each sentence: the mean over its tokens."""
        tokens = self.tokenizer(sentences, padding=True, truncation=True, max_length=256, return_tensors="pt")
        states = self.encoder(**tokens).last_hidden_state
        return torch.nn.functional.normalize((states * tokens["attention_mask"][..., None]).sum(dim=1))

    def similarity(self, first: str, second: str) -> float:
        with torch.no_grad():
            a, b = self([first, second])
        return float(a @ b)
