"""A VLM in this process, through transformers."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vla_rl._nn.vlms.loading import encode, load_vlm, to_model
from vla_rl._support.cancellation import check_cancelled
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl.progress._vlm.queries import Answer, AnswerCallback, Query

# Models whose vision tower treats each image alone and hands on only its last layer, with the tower's name.
_CACHEABLE_TOWERS = {"idefics3": "vision_model", "smolvlm": "vision_model", "internvl": "vision_tower"}
_MAX_CACHED_IMAGES = 64  # about 3 MB each
_OPENING_TOKENS = 8  # enough to hold <think> at a prompt's end


@dataclass(eq=False)
class _Job:
    query: Query
    callback: AnswerCallback
    future: Future[Answer] = field(default_factory=Future)


class LocalVLM:
    """A `Backend` that answers queries in batches. Threads that ask at the same time share them."""

    def __init__(self, name: str, device: str, batch_size: int) -> None:
        from transformers import GenerationConfig

        self.model, self.processor = load_vlm(name, device)
        self.identity = [*_fingerprint(name), str(self.model.dtype)]
        self._batch_size = batch_size
        self._tokenizer = self.processor.tokenizer
        self._stop_tokens = _stop_tokens(self.model, self._tokenizer)
        # A checkpoint's own defaults, such as a repetition penalty, would bend the numbers that it answers with.
        self.model.generation_config = GenerationConfig(
            eos_token_id=self._stop_tokens, pad_token_id=self._stop_tokens[0]
        )
        config = self.model.config
        self._context = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**20
        if config.model_type in _CACHEABLE_TOWERS and getattr(config, "vision_feature_layer", -1) == -1:
            tower = getattr(self.model.base_model, _CACHEABLE_TOWERS[config.model_type])
            tower.forward = _cached_tower(tower.forward)
        self._waiting: list[_Job] = []
        self._queue_lock = threading.Lock()
        self._model_lock = threading.Lock()

    def answer(self, queries: Sequence[Query], callbacks: Sequence[AnswerCallback]) -> list[Answer]:
        """Return an answer for each query. Each is also passed to its callback as soon as it is known."""
        jobs = [_Job(query, callback) for query, callback in zip(queries, callbacks, strict=True)]
        with self._queue_lock:
            self._waiting += jobs
        try:
            return [self._finish(job) for job in jobs]
        finally:  # after a failure or an interrupt, nobody wants the rest
            self._dequeue(jobs)

    def _finish(self, job: _Job) -> Answer:
        """Whichever thread holds the model runs the oldest batch, which may be another thread's."""
        while not job.future.done():
            with self._model_lock:
                check_cancelled()
                if not job.future.done():
                    self._run_next_batch()
        return job.future.result()

    def _dequeue(self, jobs: list[_Job]) -> None:
        leaving = set(jobs)
        with self._queue_lock:
            self._waiting = [job for job in self._waiting if job not in leaving]

    def _run_next_batch(self) -> None:
        with self._queue_lock:
            decoding = self._waiting[0].query.decoding
            batch = [job for job in self._waiting if job.query.decoding == decoding][: self._batch_size]
        self._dequeue(batch)
        try:
            answers = self._generate([job.query for job in batch])
            for job, answer in zip(batch, answers, strict=True):
                job.callback(answer)
                job.future.set_result(answer)
        except BaseException as error:
            for job in batch:
                if not job.future.done():
                    job.future.set_exception(error)
            raise

    def _generate(self, queries: list[Query]) -> Iterator[Answer]:
        decoding = queries[0].decoding
        inputs = encode(self.processor, [query.prompt for query in queries], decoding.system, decoding.open_ended)
        width = inputs["input_ids"].shape[1]
        limit = decoding.max_tokens or self._context
        if width + limit > self._context and len(queries) > 1:  # so that one long prompt does not cut the others short
            for query in queries:
                yield from self._generate([query])
            return
        if width >= self._context:
            yield Answer(rejected=f"the prompt has {width} tokens, and the VLM takes {self._context}; use fewer frames")
            return
        sampler = _Sampler(queries, self._token_id(decoding.word) if decoding.word else None)
        try:
            with torch.inference_mode():
                output = self.model.generate(
                    **to_model(inputs, self.model),
                    max_new_tokens=min(limit, self._context - width),
                    logits_processor=[sampler],
                )
        except torch.OutOfMemoryError:
            output = None  # it is tried again outside this block, whose traceback holds the failed pass's tensors
        if output is None:
            yield from self._generate_in_halves(queries)
            return
        for row, ids in enumerate(output[:, width:].tolist()):
            prompt = inputs["input_ids"][row][inputs["attention_mask"][row] == 1].tolist()
            yield self._decode(prompt, ids, sampler.alternatives[row]).without_reasoning()

    def _generate_in_halves(self, queries: list[Query]) -> Iterator[Answer]:
        if len(queries) == 1:
            raise UserError(
                "The VLM ran out of memory on a single prompt. Use fewer or smaller frames, or a smaller model.vlm."
            )
        half = len(queries) // 2
        self._batch_size = min(self._batch_size, half)
        say(f"Warning: the VLM ran out of memory. It goes on with model.batch_size={self._batch_size}.")
        for first in range(0, len(queries), half):
            yield from self._generate(queries[first : first + half])

    def _decode(self, prompt: list[int], ids: list[int], alternatives: list[list[tuple[int, float]]]) -> Answer:
        """`ids` are one row's new tokens, with padding after the token that stops it."""
        decode = self._tokenizer.decode
        end = next((position for position, token in enumerate(ids) if token in self._stop_tokens), len(ids))
        generated = min(end + 1, len(ids))
        text = decode(ids[:end], skip_special_tokens=True)
        if decode(prompt[-_OPENING_TOKENS:]).rstrip().endswith("<think>"):  # the chat template opened the block
            text = f"<think>{text}"
        return Answer(
            text=text,
            truncated=end == len(ids),
            tokens=[decode([token]) for token in ids[:end]] if alternatives else [],
            alternatives=[
                [(decode([token]), log_prob) for token, log_prob in position] for position in alternatives[:generated]
            ],
            prompt_tokens=len(prompt),
            completion_tokens=generated,
        )

    def _token_id(self, word: str) -> int:
        # After other text, since some tokenizers treat the start of a text differently.
        without = self._tokenizer.encode(":", add_special_tokens=False)
        with_word = self._tokenizer.encode(f":{word}", add_special_tokens=False)
        if with_word[:-1] != without:
            raise UserError(f"This VLM has no single token for {word!r}. Choose another model.vlm.")
        return int(with_word[-1])


class _Sampler:
    """A logits processor that notes the likeliest tokens, and samples with a generator for each row.

    So an answer does not depend on the other queries in its batch.
    """

    def __init__(self, queries: list[Query], always_noted: int | None) -> None:
        self._decoding = queries[0].decoding
        self._always_noted = always_noted
        self._generators = [torch.Generator().manual_seed(query.seed % 2**63) for query in queries]
        # By row and position: (token, log-probability).
        self.alternatives: list[list[list[tuple[int, float]]]] = [[] for _ in queries]

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        if self._decoding.alternatives:
            self._note(logits.float().log_softmax(-1).cpu())
        if not self._decoding.temperature:
            return logits
        vocabulary = logits.shape[1]
        noise = torch.stack([torch.empty(vocabulary).exponential_(generator=each) for each in self._generators])
        return logits - self._decoding.temperature * noise.log().to(logits.device)  # Gumbel: its argmax is a sample

    def _note(self, log_probs: Tensor) -> None:
        for noted, row in zip(self.alternatives, log_probs, strict=True):
            ids = row.topk(self._decoding.alternatives).indices.tolist()
            if self._always_noted is not None and self._always_noted not in ids:
                ids.append(self._always_noted)
            noted.append(list(zip(ids, row[ids].tolist(), strict=True)))


def _stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    if stops is None:
        stops = tokenizer.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops)


def _cached_tower(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A vision tower that computes each image once. A frame is in several prompts, and is most of their cost."""
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    features: OrderedDict[bytes, Tensor] = OrderedDict()  # the most recently used last

    def cached_forward(pixel_values: Tensor, patch_attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        keys = [hashlib.sha1(image.contiguous().view(torch.uint8).numpy()).digest() for image in pixel_values.cpu()]
        new_rows = {key: row for row, key in enumerate(keys) if key not in features}
        if new_rows:
            rows = list(new_rows.values())
            if patch_attention_mask is not None:
                kwargs["patch_attention_mask"] = patch_attention_mask[rows]
            states = forward(pixel_values=pixel_values[rows], **kwargs).last_hidden_state
            for key, state in zip(new_rows, states, strict=True):
                features[key] = state.clone()
        for key in keys:
            features.move_to_end(key)
        stacked: Any = torch.stack([features[key] for key in keys])  # [images, patches, width]
        while len(features) > _MAX_CACHED_IMAGES:
            features.popitem(last=False)
        return BaseModelOutputWithPooling(last_hidden_state=stacked)

    return cached_forward


def _fingerprint(name: str) -> list[Any]:
    """Changes when the checkpoint does, so that stored answers of other weights are not reused."""
    from transformers.utils import cached_file

    folder = Path(name).expanduser()
    if not folder.is_dir():
        commit = Path(str(cached_file(name, "config.json", local_files_only=True))).parent.name
        return [name, commit]
    stats = {path.name: path.stat() for path in sorted(folder.iterdir()) if path.is_file()}
    return [str(folder.resolve()), [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]]
