"""The built-in embedder. Making one costs nothing: the model is fetched and loaded when first used."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from warmloop.conversation.errors import ConfigError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

MAX_TOKENS = 128


class MiniLM:
    """all-MiniLM-L6-v2, a 23 MB English sentence model, run on one core."""

    name = "Xenova/all-MiniLM-L6-v2"

    def __init__(self) -> None:
        if not all(map(find_spec, ("huggingface_hub", "onnxruntime", "tokenizers"))):
            raise ConfigError('Semantic search needs the `semantic` extra. In a clone, run: pip install ".[semantic]"')

    def embed(self, texts: Sequence[str], /) -> ArrayLike:
        """Return one vector for each text."""
        tokenizer, session = self._loaded
        vectors = []
        # One at a time: an int8 model scales its activations per batch, so a vector would depend on its
        # neighbours. On one core, batches are no faster.
        for text in texts:
            encoded = tokenizer.encode(text)
            inputs = {
                "input_ids": [encoded.ids],
                "attention_mask": [encoded.attention_mask],
                "token_type_ids": [encoded.type_ids],
            }
            vectors.append(session.run(None, inputs)[0][0].mean(axis=0))
        return vectors

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import onnxruntime
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(self._file("tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.enable_truncation(MAX_TOKENS)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        model = self._file("onnx/model_quantized.onnx")
        return tokenizer, onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def _file(self, path: str) -> str:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        # A downloaded model is never checked for updates, which would not match the cached vectors.
        cached = try_to_load_from_cache(self.name, path)
        return cached if isinstance(cached, str) else hf_hub_download(self.name, path)
