"""Chains of random structure."""

import chains

from sdc_kernels.chain.analysis import pixel_count
from sdc_kernels.chain.ops import (
    Activation,
    Affine,
    Chain,
    Conv,
    Gather,
    Link,
    Mean,
    Pool,
    Product,
    Resize,
    Standardise,
    Sum,
)
from sdc_kernels.chain.shapes import channel_origins, output_shape, value_shapes

ACTIVATIONS = [Activation.NONE, Activation.RELU, Activation.RELU6, Activation.SILU] * 2 + [
    *Activation
]
AFFINES = [Affine(True, True), Affine(True, factor=0.5), Affine(False, True, -2.0, 0.25)]


def random_link(rng, shapes, norms):
    source = len(shapes) - 1 if rng.random() < 0.75 else rng.randrange(len(shapes))
    shape = shapes[source]
    channels, kernel, stride = (
        shape.channels,
        rng.choice([3, 3, 3, 1, 2, 5]),
        rng.choice([1, 1, 1, 2, 3]),
    )
    padding = rng.choice([kernel // 2] * 4 + ["same", 0])
    dilation, pool_padding = 1, kernel // 2
    if rng.random() < 0.4:
        kernel = rng.choice([1, 2, 3, 7]), rng.choice([1, 3, 4, 11, 16])
        stride = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 4])
        dilation = rng.choice([1, 1, 2, 3, (1, 2), (6, 1)])
        padding = rng.choice(["same", 0, tuple(rng.randint(0, 5) for _ in range(4))])
        pool_padding = tuple(rng.randint(0, side // 2) for side in kernel)
    groups = rng.choice([g for g in (1, 2, 3) if channels % g == 0])
    others = [v for v, other in enumerate(shapes) if v != source]
    alike = [v for v in others if shapes[v][2:] == shape[2:]]
    sources = (source,)
    kind = rng.choice(
        ["depthwise"] * 4 + ["pointwise"] * 4 + ["dense", "pool", "join", "join", "other"]
    )
    if kind == "depthwise":
        op = Conv(
            channels * rng.choice([1, 1, 1, 2]),
            kernel,
            stride,
            padding,
            channels,
            rng.random() < 0.3,
            dilation=dilation,
        )
    elif kind in ("pointwise", "dense"):
        window = (kernel, stride, padding) if kind == "dense" else (1, 1, 0)
        op = Conv(
            groups * rng.randint(2, 9), *window, groups, rng.random() < 0.3, dilation=dilation
        )
    elif kind == "pool":
        options = rng.random() < 0.3, rng.random() < 0.7
        op = Pool(rng.choice(["avg", "max"]), kernel, stride, pool_padding, *options)
    elif kind == "other":
        size = rng.randint(1, 20), rng.randint(1, 20)
        resizes = Resize(2), Resize(size=size), Resize(1.5, None, "bilinear")
        resize = rng.choice([*resizes, Resize(None, size, "bilinear", rng.random() < 0.5)])
        op = rng.choice([Mean(), Sum(), resize, Standardise() if channels > 3 else Sum()])
    elif gates := [v for v in others if shapes[v][1:] == (channels, 1, 1)]:
        op, sources = Product(), (source, rng.choice(gates))
    elif same := [v for v in alike if shapes[v].channels == channels and rng.random() < 0.7]:
        op, sources = rng.choice([Sum(), Product()]), (source, rng.choice(same))
    else:
        sources = (source, *rng.sample(alike, min(len(alike), 1)))
        total = sum(shapes[v].channels for v in sources)
        order = rng.choice([None, tuple(rng.sample(range(total), rng.randint(2, total)))])
        return Link(Gather(order), sources)
    # Statistics of a few values would magnify rounding past the tolerance.
    try:
        result = output_shape(op, [shapes[value] for value in sources])
    except ValueError:
        return random_link(rng, shapes, norms)
    norm = rng.choice(norms) if pixel_count(result) >= 12 else None
    norm = rng.choice(AFFINES) if rng.random() < 0.15 else norm
    return Link(op, sources, norm, rng.choice(ACTIVATIONS), 0.3)


def random_chain(rng):
    size = (
        rng.choice([1, 2, 3, 5, 16, 19]),
        rng.choice([2, 3, 6, 18]),
        rng.randint(1, 18),
        rng.randint(1, 18),
    )
    sizes = [size] * rng.choice([1, 1, 2])
    norms = rng.choice(
        [[None], [None, chains.FIXED], [None, chains.FIXED, chains.BATCH, chains.BATCH]]
    )
    links, shapes = (
        [],
        value_shapes(Chain(len(sizes), (Link(Sum(), (0,)),), (len(sizes),)), sizes)[:-1],
    )
    for _ in range(rng.randint(2, 9)):
        while True:
            link = random_link(rng, shapes, norms)
            chain = Chain(len(sizes), (*links, link), (len(shapes),))
            try:
                grown = value_shapes(chain, sizes)
            except ValueError:
                continue
            origins = channel_origins(chain, grown)
            read = [origin for source in link.sources for origin in origins[source]]
            if len(set(read)) == len(read) and grown[-1].channels <= 60 and grown[-1].height <= 40:
                break
        links, shapes = [*links, link], grown
    outputs = {len(shapes) - 1, rng.randrange(len(sizes), len(shapes))}
    return Chain(len(sizes), tuple(links), tuple(outputs)), sizes


def random_stages(rng):
    """Blocks that can be sliced, which ``random_chain`` seldom happens upon."""
    size = rng.choice([1, 3, 17, 33]), 6 * rng.randint(1, 3), rng.randint(5, 12), rng.randint(5, 12)
    norms = rng.choice([[chains.BATCH], [chains.FIXED], [None, chains.FIXED, chains.BATCH]])
    links, widths = [], [size[1]]

    def add(op, width, *sources):
        after = () if isinstance(op, Gather) else (rng.choice(norms), rng.choice(ACTIVATIONS), 0.3)
        links.append(Link(op, sources or (len(links),), *after))
        widths.append(width)
        return len(links)

    def dense(kernel):
        width, bias = 6 * rng.randint(1, 8), rng.random() < 0.2
        return add(Conv(width, kernel, 1, kernel // 2, rng.choice([1, 2, 3, 6]), bias), width)

    for _ in range(rng.randint(1, 2)):
        entry = len(links)
        taps = [dense(rng.choice([1, 1, 1, 3]))] if rng.random() < 0.7 else []
        strides = [rng.choice([1, 1, 2]), 1][: rng.randint(0 if taps else 1, 2)]
        for stride in strides:
            op = chains.depthwise(widths[-1], rng.choice([3, 3, 5]), stride, rng.choice([1, 1, 2]))
            taps = [*taps * (stride == 1 and rng.random() < 0.7), add(op, op.channels)]
        total = sum(widths[tap] for tap in taps)
        order = rng.choice([None, chains.shuffle(total, 3), tuple(rng.sample(range(total), total))])
        add(Gather(order), total, *taps)
        last = dense(1)
        if 2 not in strides and widths[last] == widths[entry]:
            add(Sum(), widths[last], entry, last)
    outputs = {len(links), rng.choice([len(links), rng.randint(1, len(links))])}
    return Chain(1, tuple(links), tuple(outputs)), [size]


def random_branches(rng):
    """Sums of several branches, whose gradients can share planes."""
    width, norms = rng.choice([4, 6]), [None, chains.FIXED, chains.BATCH, chains.BATCH, AFFINES[0]]
    ops = chains.depthwise(width), chains.depthwise(width, 1), Conv(width), Sum()
    links = []

    def add(op, *sources, bare=0.0):
        norm = None if rng.random() < bare else rng.choice(norms)
        links.append(Link(op, sources, norm, rng.choice(ACTIVATIONS + [Activation.NONE] * 40), 0.3))
        return len(links)

    for _ in range(rng.randint(1, 3)):
        entry = len(links)
        terms = [entry] * (rng.random() < 0.5)
        for _ in range(rng.randint(1, 3)):
            branch = add(rng.choice(ops), entry, bare=0.2)
            terms.append(add(rng.choice(ops), branch) if rng.random() < 0.3 else branch)
        add(Sum(), *rng.sample(terms, len(terms)), bare=0.8)
    outputs = {len(links), rng.choice([len(links), rng.randint(1, len(links))])}
    size = rng.choice([1, 3, 16]), width, rng.randint(4, 9), rng.randint(4, 9)
    return Chain(1, tuple(links), tuple(outputs)), [size]
