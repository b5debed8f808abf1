"""An offloaded decoder's files and threads, and the passes that use them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx

from homespun.backends.engine import ExecutionConfig
from homespun.backends.mlx.arrays import shared_buffer
from homespun.backends.mlx.by_layer import ByLayer
from homespun.backends.mlx.checkpointing import Tree
from homespun.backends.mlx.decoder import Decoder, DecoderPass
from homespun.backends.mlx.decoder_cache import DecoderCache
from homespun.backends.mlx.feeds import rows_of
from homespun.backends.mlx.model import Cache, Chunk, Weights
from homespun.backends.mlx.stash import Stash
from homespun.backends.mlx.streaming import StreamedWeights
from homespun.offload.activation_file import ActivationFile


class OffloadedDecoder:
    """For generation it stands in for the decoder. `submit` starts an evaluation."""

    def __init__(self, decoder: Decoder, streamed: StreamedWeights, submit: Callable[[Tree], None]) -> None:
        self.decoder = decoder
        self.streamed = streamed
        self.submit = submit
        self._file: ActivationFile | None = None

    @contextmanager
    def by_layer(
        self,
        passes: Sequence[DecoderPass],
        weights: Weights,
        execution: ExecutionConfig,
        check: Callable[[], None] = lambda: None,
    ) -> Iterator[ByLayer]:
        """However it ends, the device and the activations' file are then idle, and another pass can begin."""
        # A lone micro-batch that no backward pass follows has nothing that waits.
        waits = len(passes) > 1 or passes[0].options.training
        file = self._activation_file() if waits and execution.offload.activations else None
        run = ByLayer(self.decoder, passes, weights, self.streamed, Stash(file), execution, self.submit, check)
        try:
            yield run
        finally:
            run.wait()
            if file:
                file.clear()

    def next_logits(
        self, weights: Weights, chunks: Sequence[Chunk], wanted: Sequence[int], cache: Cache
    ) -> mx.array | None:
        assert isinstance(cache, DecoderCache)
        inputs = cache.add(chunks)
        passes = [DecoderPass(self.decoder, own.tokens, None, own.options, own.feeds, cache.layers) for own in inputs]
        with self.by_layer(passes, weights, ExecutionConfig()) as run:
            run.forward()
            if not wanted:
                return None
            slots = [slot for own in inputs for slot in own.feeds.slots]
            last_tokens = [own.feeds.last_tokens(x) for own, x in zip(inputs, run.last_outputs(), strict=True)]
            return self.decoder.soft_capped(run.logits(rows_of(wanted, slots, last_tokens)))

    def take_wait(self) -> float:
        """The seconds spent waiting for the disk since the last call."""
        waited = self.streamed.take_wait()
        if self._file:
            waited += self._file.waited
            self._file.waited = 0.0
        return waited

    def close(self) -> None:
        self.streamed.close()
        if self._file:
            self._file.close()
            self._file = None

    def _activation_file(self) -> ActivationFile:
        if self._file is None:
            self._file = ActivationFile(shared_buffer)
        return self._file
