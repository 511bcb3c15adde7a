"""A few requests, as a scheduler would feed them to one layer, and what each token must get back."""

from dataclasses import dataclass

import torch

from tests.adapters import plain

STEPS = ((20, 1, 3), (9, 1, 0), (1, 1, 1), (3, 3, 3))
"""The new tokens of each request: prompts, a second chunk beside a decode, decodes, and drafts."""
ROOM = 256
"""For each request, in the cache."""


@dataclass
class Batch:
    requests: list
    starts: list
    counts: list

    @property
    def lengths(self):
        return [start + count for start, count in zip(self.starts, self.counts, strict=True)]

    def pick(self, by_request):
        """The new tokens' rows of a (requests, positions, ...) array, packed."""
        spans = zip(self.requests, self.starts, self.lengths, strict=True)
        return torch.cat([by_request[request, start:end] for request, start, end in spans])


def batches(steps=STEPS):
    """Within each, the requests with the fewest new tokens come first."""
    done = [0] * len(steps[0])
    for counts in steps:
        requests = sorted((i for i, count in enumerate(counts) if count), key=counts.__getitem__)
        yield Batch(requests, [done[i] for i in requests], [counts[i] for i in requests])
        done = [old + new for old, new in zip(done, counts, strict=True)]


def numbers(*shape):
    return plain.normal("cpu", len(STEPS[0]), ROOM, *shape)


def pages(size):
    """Each request's, shuffled. Both engines keep page 0 for padding."""
    return (1 + torch.randperm(len(STEPS[0]) * ROOM // size)).view(len(STEPS[0]), -1).int()


def slots(page_table):
    size = ROOM // page_table.shape[1]
    return (page_table[:, :, None].long() * size + torch.arange(size)).flatten(1)


def assert_attends(got, batch, q, k, v, **options):
    def expected(dtype):
        spans = zip(batch.requests, batch.starts, batch.lengths, strict=True)
        parts = [(q[None, i, start:end], k[None, i, :end], v[None, i, :end]) for i, start, end in spans]
        return torch.cat([plain.attention(*(x.to(dtype) for x in part), **options)[0][0] for part in parts]).flatten(1)

    plain.assert_accurate(got.flatten(1), expected(torch.float64), expected(torch.bfloat16), str(batch))
