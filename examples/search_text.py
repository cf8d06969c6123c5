"""Embed the paragraphs of a text file or folder with MiniLM, and find those nearest a query."""

import argparse
import textwrap
import time
from pathlib import Path
from typing import Any

import numpy as np

import asynctrt
import terminal
from paragraphs import read_paragraphs

MODEL = "hf://Xenova/all-MiniLM-L6-v2"
DOCS = Path(__file__).resolve().parent.parent / "docs"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="What happens when I cancel a request?")
    parser.add_argument("--text", type=Path, default=DOCS, help="a file or folder (our docs)")
    parser.add_argument("--model", default=MODEL, help="a text model's folder, or hf://OWNER/NAME")
    parser.add_argument("--pooling", help="mean, cls or last, for a model that does not say")
    parser.add_argument("--device", default="auto", help="auto, cuda, cuda:1 or cpu")
    return parser.parse_args()


async def main() -> None:
    arguments = parse_arguments()
    if not arguments.query.strip():
        raise terminal.UserError("the query is empty")
    paragraphs = read_paragraphs(arguments.text)
    pooling: Any = arguments.pooling or ("mean" if arguments.model == MODEL else None)

    async with asynctrt.open_pool(
        arguments.model, device=arguments.device, pooling=pooling, precision="fp16", progress=True
    ) as pool:
        start = time.perf_counter()
        async with pool.map(paragraph.text for paragraph in paragraphs) as results:
            embeddings = np.concatenate([outputs["embedding"] async for outputs in results])
        terminal.print_rate(pool, len(embeddings), "paragraphs", time.perf_counter() - start)
        if cut := pool.statistics().truncated:
            print(f"{cut} long paragraph(s) are judged by their beginnings.")
        query = (await pool.infer(arguments.query))["embedding"][0]

    print(f"\nQuery: {terminal.printable(arguments.query)}")
    scores = embeddings @ query / np.linalg.norm(embeddings, axis=1) / np.linalg.norm(query)
    for index in np.argsort(-scores)[:3]:
        paragraph = paragraphs[index]
        name = paragraph.path.relative_to(arguments.text.parent)
        print(f"\n{scores[index]:.2f}  {terminal.printable(name)}:{paragraph.line}")
        text = terminal.printable(paragraph.text)
        print(textwrap.indent(textwrap.fill(text, 80, max_lines=5), " " * 6))


if __name__ == "__main__":
    terminal.run(main)
