"""Runs one engine on fixed prompts. `python -m tests.engines.generate REQUEST` writes what it said, as JSON.

An answer has, for each new token, that token and the five best log-probabilities. An encoder's is its embedding.
"""

import json
import os
import random
import sys
from pathlib import Path

LENGTHS = (1, 2, 5, 17, 40, 64, 65, 130, 255, 300, 700, 1100)
NEW_TOKENS = 12
CHUNK, SEQUENCES, CONTEXT = 256, 8, 2048


def waves():
    """More prompts than run at once, some of several chunks; then the same again, but for their ends."""
    generator = random.Random(0)
    first = [generator.choices(range(10, 500), k=length) for length in LENGTHS * 2]
    return first, [prompt[: len(prompt) * 3 // 4] + generator.choices(range(10, 500), k=9) for prompt in first]


class Vllm:
    def __init__(self, model, backend, mode, embeds, **settings):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm

        graphs = {"cudagraph_capture_sizes": [1, 4, 8, 16, 32, CHUNK]}
        if mode == "graphs":  # even mixed batches are captured whole
            graphs |= {"mode": 0, "cudagraph_mode": "FULL"}
        self.vllm, self.cached, self.embeds = vllm, 0, embeds
        self.engine = vllm.LLM(
            model,
            attention_backend=backend,
            runner="pooling" if embeds else "auto",
            skip_tokenizer_init=not embeds,
            disable_log_stats=False,
            max_model_len=CONTEXT,
            max_num_seqs=SEQUENCES,
            max_num_batched_tokens=CONTEXT if embeds else CHUNK,
            gpu_memory_utilization=0.02,
            kv_cache_memory_bytes=1 << 27,
            **{"enforce_eager": True} if mode == "eager" else {"compilation_config": graphs},
            **settings,
        )

    def answer(self, prompts):
        prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
        if self.embeds:
            return [result.outputs.embedding for result in self.engine.embed(prompts, use_tqdm=False)]
        sampling = self.vllm.SamplingParams(
            temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=5, detokenize=False
        )
        results = self.engine.generate(prompts, sampling, use_tqdm=False)
        self.cached += sum(result.num_cached_tokens for result in results)
        return [
            [
                [token, sorted(x.logprob for x in best.values())[-5:]]
                for token, best in zip(o.token_ids, o.logprobs, strict=True)
            ]
            for o in (result.outputs[0] for result in results)
        ]

    @property
    def accepted(self):
        return sum(x.value for x in self.engine.get_metrics() if x.name == "vllm:spec_decode_num_accepted_tokens")


class Sglang:
    def __init__(self, model, backend, mode, embeds, **settings):
        import sglang

        graphs = {"decode": {"max_bs": SEQUENCES}, "prefill": {"bs": [16, 64, CHUNK]}}
        if mode == "eager":
            graphs = {"decode": {"backend": "disabled"}, "prefill": {"backend": "disabled"}}
        self.cached, self.accepted, self.embeds = 0, 0, embeds
        self.engine = sglang.Engine(
            model_path=model,
            attention_backend=backend,
            sampling_backend="pytorch",
            is_embedding=embeds,
            skip_tokenizer_init=True,
            context_length=CONTEXT,
            max_running_requests=SEQUENCES,
            max_total_tokens=16 * CONTEXT,
            mem_fraction_static=0.9,
            cuda_graph_config=graphs,
            **{"disable_radix_cache": True, "chunked_prefill_size": -1}
            if embeds
            else {"chunked_prefill_size": CHUNK, "enable_mixed_chunk": True},
            **settings,
        )

    def answer(self, prompts):
        if self.embeds:
            from sglang.srt.managers.io_struct import EmbeddingReqInput

            replies = self.engine.tokenizer_manager.generate_request(EmbeddingReqInput(input_ids=prompts), None)
            return [result["embedding"] for result in self.engine.loop.run_until_complete(anext(replies))]
        sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        results = self.engine.generate(
            input_ids=prompts, sampling_params=sampling, return_logprob=True, top_logprobs_num=5
        )
        facts = [result["meta_info"] for result in results]
        self.cached += sum(each["cached_tokens"] for each in facts)
        self.accepted += sum(NEW_TOKENS - 1 - each.get("spec_verify_ct", NEW_TOKENS - 1) for each in facts)
        return [
            [
                [own[1], sorted(x[0] for x in best)]
                for own, best in zip(each["output_token_logprobs"], each["output_top_logprobs"], strict=True)
            ]
            for each in facts
        ]


class Transformers:
    """In float32, where an engine has only one back end of its own to compare with."""

    cached = accepted = 0

    def __init__(self, model, **_):
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32").cuda()

    def answer(self, prompts):
        return [list(self._continue(prompt)) for prompt in prompts]

    def _continue(self, tokens):
        import torch

        for _ in range(NEW_TOKENS):
            with torch.no_grad():
                best = self.model(torch.tensor([tokens]).cuda()).logits[0, -1].log_softmax(0).topk(5)
            tokens = [*tokens, int(best.indices[0])]
            yield [tokens[-1], sorted(best.values.tolist())]


def main(engine, out, settings):
    kind = Transformers if settings["backend"] == "transformers" else {"vllm": Vllm, "sglang": Sglang}[engine]
    runner, (first, second) = kind(**settings), waves()
    answers = runner.answer(first) + runner.answer(second)
    alone = [runner.answer([prompt])[0] for prompt in first[: len(LENGTHS) : 3]]
    Path(out).write_text(
        json.dumps({"answers": answers, "alone": alone, "cached": runner.cached, "accepted": runner.accepted})
    )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
