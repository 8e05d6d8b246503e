"""Views that compiled code returns."""

import torch

from tests.samples import pair


def test_a_write_through_a_view_that_compiled_code_returned_reaches_its_base(ranks):
    def function(x):
        row, channel = (torch.compile(f, backend="aot_eager")(x) for f in (lambda x: x[:, 1], lambda x: x[..., 0]))
        doubled, its_row = torch.compile(lambda x: ((y := 2 * x), y[:, 5]), backend="aot_eager")(x)
        before = torch.einsum("bikd,bjkd->bijd", x, x)
        row.fill_(1)
        channel.mul_(3)
        its_row.zero_()
        return x, doubled, before, row

    ranks.assert_matches_serial(function, pair(cols=(3, 4)), backward=False)
