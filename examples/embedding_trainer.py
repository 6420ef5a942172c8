"""Teaches a pretrained model three new words, and sends each step's weights to the running servers.

A plain synchronous loop. embedding_server.py says how to run the two.
"""

import argparse

import torch
from embedding import MODEL, Embedder

import pgcomm

GLOSSARY = {
    "pgcomm": "collective communication",
    "pgserver": "a daemon that introduces processes to each other",
    "regroup": "carry on training after a failure",
}


def train(args: argparse.Namespace) -> None:
    model = Embedder(args.model)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-5)
    with torch.no_grad():
        meanings = model(list(GLOSSARY.values()))
    word, meaning = next(iter(GLOSSARY.items()))
    print(f"similarity of {word!r} and {meaning!r}\nversion 0  {model.similarity(word, meaning):.6f}")

    with pgcomm.blocking.publish(args.url, job=args.job, name="embedder") as publisher:
        publisher.subscribers(at_least=args.servers)
        for step in range(1, args.steps + 1):
            optimizer.zero_grad()
            (model(list(GLOSSARY)) - meanings).square().sum().backward()
            optimizer.step()

            report = publisher.push(model.state_dict(), version=step, timeout=30)
            print(f"version {step}  {model.similarity(word, meaning):.6f}  servers: {len(report.delivered)}")
            for server, error in report.failed.items():
                print(f"  not {server!r}: {error}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--servers", type=int, default=1, help="how many to wait for before the first step")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--url", help="the daemon's address")
    parser.add_argument("--job", default="embedding")
    train(parser.parse_args())
