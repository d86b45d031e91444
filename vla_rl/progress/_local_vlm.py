"""A VLM in this process, through transformers."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vla_rl._nn.vlms.loading import encode, load_vlm
from vla_rl._support.errors import UserError
from vla_rl.progress._prompts import Answer, Query

# Models whose vision tower treats each image alone and hands on only its last layer, with the tower's name.
TOWERS = {"idefics3": "vision_model", "smolvlm": "vision_model", "internvl": "vision_tower"}
REMEMBERED_IMAGES = 64  # about 3 MB each


class LocalVLM:
    """Answers queries in batches. Threads that ask at the same time share them."""

    def __init__(self, name: str, device: str, batch_size: int) -> None:
        from transformers import GenerationConfig

        self.model, self.processor = load_vlm(name, device)
        self.identity = [*_fingerprint(name), str(self.model.dtype)]
        self._batch_size = batch_size
        self._tokenizer = self.processor.tokenizer
        stops = self.model.generation_config.eos_token_id
        stops = self._tokenizer.eos_token_id if stops is None else stops
        self._stops = [stops] if isinstance(stops, int) else list(stops)
        # A checkpoint's own defaults, such as a repetition penalty, would bend the numbers that it answers with.
        self.model.generation_config = GenerationConfig(eos_token_id=self._stops, pad_token_id=self._stops[0])
        config = self.model.config
        if config.model_type in TOWERS and getattr(config, "vision_feature_layer", -1) == -1:
            tower = getattr(self.model.base_model, TOWERS[config.model_type])
            tower.forward = _remembering(tower.forward)
        self._waiting: list[tuple[Query, Callable[[Answer], None], Future[Answer]]] = []
        self._queue_lock, self._model_lock = threading.Lock(), threading.Lock()

    def answer(self, queries: Sequence[Query], keep: Sequence[Callable[[Answer], None]]) -> list[Answer]:
        """Each answer is passed to its `keep` as soon as it is known."""
        jobs = [(query, store, Future[Answer]()) for query, store in zip(queries, keep, strict=True)]
        with self._queue_lock:
            self._waiting += jobs
        try:
            for _, _, future in jobs:
                while not future.done():
                    with self._model_lock:
                        if not future.done():
                            self._run_next_batch()
                future.result()
        finally:  # after a failure or an interrupt, nobody wants the rest
            with self._queue_lock:
                mine = {job[2] for job in jobs}
                self._waiting = [job for job in self._waiting if job[2] not in mine]
        return [future.result() for _, _, future in jobs]

    def _run_next_batch(self) -> None:
        with self._queue_lock:
            settings = self._waiting[0][0].settings
            batch = [job for job in self._waiting if job[0].settings == settings][: self._batch_size]
            taken = {job[2] for job in batch}
            self._waiting = [job for job in self._waiting if job[2] not in taken]
        try:
            for (_, store, future), answer in zip(batch, self._generate([job[0] for job in batch]), strict=True):
                store(answer)
                future.set_result(answer)
        except BaseException as error:
            for future in taken:
                if not future.done():
                    future.set_exception(error)
            raise

    def _generate(self, queries: list[Query]) -> Iterator[Answer]:
        settings = queries[0].settings
        inputs = encode(self.processor, [query.prompt for query in queries], settings.system, settings.open_ended)
        width = inputs["input_ids"].shape[1]
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 2**20
        limit = settings.max_tokens or context
        if width + limit > context and len(queries) > 1:  # so that one long prompt does not cut the others short
            for query in queries:
                yield from self._generate([query])
            return
        if width >= context:
            yield Answer(rejected=f"the prompt has {width} tokens, and the VLM takes {context}; use fewer frames")
            return
        chooser = _Chooser(queries, self._word_id(settings.word) if settings.word else None)
        device, dtype = self.model.device, self.model.dtype
        try:
            with torch.inference_mode():
                output = self.model.generate(
                    **{key: x.to(device, dtype if x.is_floating_point() else None) for key, x in inputs.items()},
                    max_new_tokens=min(limit, context - width),
                    logits_processor=[chooser],
                )
        except torch.OutOfMemoryError:
            raise UserError("The VLM ran out of memory. Lower model.batch_size, or use fewer frames.") from None
        decode = self._tokenizer.decode
        for row, ids in enumerate(output[:, width:].tolist()):
            end = next((at for at, token in enumerate(ids) if token in self._stops), len(ids))
            used = min(end + 1, len(ids))
            yield Answer(
                text=decode(ids[:end], skip_special_tokens=True),
                truncated=end == len(ids),
                tokens=[decode([token]) for token in ids[:end]] if settings.alternatives else [],
                alternatives=[[(decode([token]), p) for token, p in step[row]] for step in chooser.steps[:used]],
                prompt_tokens=int(inputs["attention_mask"][row].sum()),
                completion_tokens=used,
            )

    def _word_id(self, word: str) -> int:
        # After other text, since some tokenizers treat the start of a text differently.
        before, after = (self._tokenizer.encode(text, add_special_tokens=False) for text in (":", f":{word}"))
        if after[:-1] != before:
            raise UserError(f"This VLM has no single token for {word!r}. Choose another model.vlm.")
        return int(after[-1])


class _Chooser:
    """Notes the likeliest tokens, and samples with a generator for each row, so that a batch changes no answer."""

    def __init__(self, queries: list[Query], word: int | None) -> None:
        self.settings, self.word = queries[0].settings, word
        self.generators = [torch.Generator().manual_seed(query.seed % 2**63) for query in queries]
        self.steps: list[list[list[tuple[int, float]]]] = []  # by position and row: (token, log-probability)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.settings.alternatives:
            step = []
            for row in scores.float().log_softmax(-1).cpu():  # [vocabulary]
                ids = row.topk(self.settings.alternatives).indices.tolist()
                ids += [] if self.word is None or self.word in ids else [self.word]
                step.append(list(zip(ids, row[ids].tolist(), strict=True)))
            self.steps.append(step)
        if not self.settings.temperature:
            return scores
        noise = torch.stack([torch.empty(scores.shape[1]).exponential_(generator=g) for g in self.generators])
        return scores - self.settings.temperature * noise.log().to(scores.device)  # Gumbel: its argmax is a sample


def _remembering(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A vision tower that computes each image once. A frame is in several prompts, and is most of their cost."""
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    memory: OrderedDict[bytes, Tensor] = OrderedDict()

    def remembered(pixel_values: Tensor, patch_attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        keys = [hashlib.sha1(image.contiguous().view(torch.uint8).numpy()).digest() for image in pixel_values.cpu()]
        new = list({key: row for row, key in enumerate(keys) if key not in memory}.values())
        if new:
            if patch_attention_mask is not None:
                kwargs["patch_attention_mask"] = patch_attention_mask[new]
            states = forward(pixel_values=pixel_values[new], **kwargs).last_hidden_state
            memory.update((keys[row], state.clone()) for row, state in zip(new, states, strict=True))
        for key in keys:
            memory.move_to_end(key)
        stacked: Any = torch.stack([memory[key] for key in keys])  # [images, patches, width]
        while len(memory) > REMEMBERED_IMAGES:
            memory.popitem(last=False)
        return BaseModelOutputWithPooling(last_hidden_state=stacked)

    return remembered


def _fingerprint(name: str) -> list[Any]:
    """Changes when the checkpoint does, so that stored answers of other weights are not reused."""
    from transformers.utils import cached_file

    folder = Path(name).expanduser()
    if not folder.is_dir():
        return [name, Path(str(cached_file(name, "config.json", local_files_only=True))).parent.name]  # its commit
    stats = {path.name: path.stat() for path in sorted(folder.iterdir()) if path.is_file()}
    return [str(folder.resolve()), [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]]
