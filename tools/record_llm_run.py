"""Record a language model's structured concepts for a data set's training rows, with the full transcript.

Replies are cached in the user's cache directory, so an interrupted run resumes where it stopped.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from conceptscale.concepts.recorded import BEIJING_COLUMN_DESCRIPTIONS, BEIJING_DOMAIN
from conceptscale.data.datasets import get_cache_directory
from conceptscale.data.schema import Schema
from conceptscale.data.windows import make_training_windows
from conceptscale.experiments.protocols import load_dataset
from conceptscale.proposers.base import make_task
from conceptscale.proposers.endpoint import CachedEndpoint, Endpoint, Reply
from conceptscale.proposers.structured import request_structured_concepts

SUB_WINDOW = 4  # ConceptTS's, in rows


def main(arguments: Sequence[str] | None = None) -> None:
    "Write transcript.jsonl and concepts.json to the output directory."
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--key-variable")
    parser.add_argument("--station", default="Aotizhongxin", help="a station of the Beijing data set")
    parser.add_argument("--generated", action="store_true", help="use generated rows with the same columns")
    parser.add_argument("--repairs", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    dataset = load_dataset(f"beijing/{options.station}", generated=options.generated)
    schema = Schema.fit(dataset.train, dataset.target, dataset.known)
    windows, _ = make_training_windows(dataset.train, None, schema, dataset.lookback, dataset.horizons[0])
    task = make_task(windows, SUB_WINDOW, seed=options.seed)
    columns = {name: text for name, text in BEIJING_COLUMN_DESCRIPTIONS.items() if name in schema.channel_columns}
    request_options = {"seed": options.seed, "temperature": 0}
    endpoint = Endpoint(options.model, options.base_url, options.key_variable, options=request_options)
    cached_endpoint = CachedEndpoint(endpoint, get_cache_directory() / "replies", options.seed)

    options.output_directory.mkdir(parents=True, exist_ok=True)
    with (options.output_directory / "transcript.jsonl").open("w", encoding="utf-8") as transcript:

        def request_reply(prompt: str, reply_schema: dict[str, Any]) -> Reply:
            reply = cached_endpoint.request_reply(prompt, reply_schema)
            record = {"prompt": prompt, "schema": reply_schema, "options": request_options, "reply": asdict(reply)}
            print(json.dumps(record, ensure_ascii=False), file=transcript, flush=True)
            return reply

        concepts = request_structured_concepts(task, request_reply, BEIJING_DOMAIN, columns, repairs=options.repairs)
    concepts.to_json(options.output_directory / "concepts.json")
    print(concepts.provenance[0]["note"])


if __name__ == "__main__":
    main()
