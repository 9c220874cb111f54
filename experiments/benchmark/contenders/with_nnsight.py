"""nnsight: one invoke a batch, steering inside `tracer.iter`, and `tracer.stop` before the head."""

from typing import Any

import nnsight
from torch import Tensor

from experiments.benchmark.contenders.peer import Peer, pool
from experiments.benchmark.setups import stand_in_tokenizer
from experiments.benchmark.works import Row


class Driver(Peer):
    def __init__(self, hf: Any) -> None:
        super().__init__(hf)
        self.model = nnsight.TransformersModel(
            hf, task="text-generation", tokenizer=stand_in_tokenizer(), device=self.device
        )

    def generate(self, rows: list[Row], ids: Tensor, **options: Any) -> Tensor:
        blocks = self.model.model.layers
        addends = self.addends(rows)
        # The default streamer copies every step's tokens to the CPU, and nothing here reads them.
        with self.model.generate(input_ids=ids, streamer=None, **options) as tracer:
            for _ in tracer.iter[: options["max_new_tokens"]]:
                for layer, addend in addends.items():
                    blocks[layer].output.add_(addend)
            output = tracer.result.save()
        return output

    def capture(self, ids: Tensor, shares: Tensor) -> list[Tensor]:
        with self.model.trace(input_ids=ids, use_cache=False) as tracer:
            means = nnsight.save([])
            for block in self.model.model.layers:
                means.append(pool(block.output, shares))
            tracer.stop()
        return means
