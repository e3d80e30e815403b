"""Chains for the executor tests: one of each kind that the library builds."""

from sdc_kernels.chain.ops import (
    Activation,
    Chain,
    Conv,
    Gather,
    Link,
    Mean,
    Norm,
    Pool,
    Product,
    Resize,
    Sum,
)

BATCH, FIXED = Norm(batch=True), Norm(batch=False)
RELU, SILU = Activation.RELU, Activation.SILU


def shuffle(channels, groups):
    return tuple(
        g * (channels // groups) + i for i in range(channels // groups) for g in range(groups)
    )


def depthwise(channels, kernel=3, stride=1, multiplier=1, bias=False):
    return Conv(channels * multiplier, kernel, stride, kernel // 2, channels, bias)


def single(op, norm=None, activation=Activation.NONE):
    return Chain(1, (Link(op, (0,), norm, activation),), (1,))


def successive(channels, stride=1, norm=None, activation=Activation.NONE):
    first = Link(depthwise(channels, stride=stride), (0,), norm, activation)
    return Chain(1, (first, Link(depthwise(channels), (1,), norm, activation)), (1, 2))


def reorder_conv(widths, channels, groups, order):
    count = len(widths)
    links = Link(Gather(order), tuple(range(count))), Link(Conv(channels, groups=groups), (count,))
    return Chain(count, links, (count + 1,))


def sdc(channels, stride=1, norm=BATCH, activation=RELU, groups=3, expansion=2, pool="avg"):
    wide = channels * expansion
    links = [
        Link(Conv(wide, groups=groups), (0,), norm, activation),
        Link(depthwise(wide, stride=stride), (1,), norm, activation),
        Link(depthwise(wide), (2,), norm, activation),
        Link(Gather(shuffle(2 * wide, groups)), (2, 3)),
        Link(Conv(channels, groups=groups), (4,), norm),
    ]
    if stride == 1:
        links.append(Link(Sum(), (0, 5)))
    else:
        links += [Link(Pool(pool, 3, stride, 1), (0,)), Link(Gather(), (6, 5))]
    return Chain(1, tuple(links), (len(links),))


def dpd(channels, stride=1, norm=BATCH, activation=RELU):
    links = (
        Link(depthwise(channels, stride=stride, multiplier=3), (0,), norm, activation),
        Link(Conv(5), (1,), norm, activation),
        Link(depthwise(5), (2,), norm, activation),
    )
    return Chain(1, links, (3,))


def psd(channels, stride=1, norm=BATCH, activation=RELU):
    links = (
        Link(Conv(4), (0,), norm, activation),
        Link(Conv(4, 3, stride, 1), (1,), norm, activation),
        Link(depthwise(4, multiplier=2), (2,), norm),
        Link(Conv(8, 1, stride), (0,), norm),
        Link(Sum(), (3, 4), None, activation),
    )
    return Chain(1, links, (5,))


def excited(channels, stride=1, norm=BATCH, activation=SILU):
    wide = 2 * channels
    links = (
        Link(Conv(wide), (0,), norm, activation),
        Link(Conv(wide, 5, stride, "same", wide), (1,), norm, activation),
        Link(Mean(), (2,)),
        Link(Conv(3, bias=True), (3,), None, activation),
        Link(Conv(wide, bias=True), (4,), None, Activation.SIGMOID),
        Link(Product(), (2, 5)),
        Link(Conv(channels), (6,), norm),
    )
    return Chain(1, links, (7,))


def unet(channels, stride=1, norm=BATCH, activation=RELU):
    """Needs maps that the stride divides."""
    links = (
        Link(depthwise(channels, stride=stride), (0,), norm, activation),
        Link(Resize(stride), (1,)),
        Link(Gather(), (2, 0)),
        Link(Conv(4, bias=True), (3,)),
    )
    return Chain(1, links, (4,))


def shuffle_unit(channels, stride=1, norm=BATCH, activation=RELU):
    half = channels // 2
    links = (
        Link(Gather(tuple(range(half))), (0,)),
        Link(Gather(tuple(range(half, channels))), (0,)),
        Link(Conv(half), (2,), norm, activation),
        Link(depthwise(half, stride=stride), (3,), norm),
        Link(Conv(half), (4,), norm, activation),
        Link(Pool("max", stride, stride), (1,)) if stride > 1 else Link(Sum(), (1,), norm),
        Link(Gather(shuffle(2 * half, 2)), (6, 5)),
    )
    return Chain(1, links, (7,))


BLOCKS = [sdc, dpd, psd, excited, unet, shuffle_unit]
