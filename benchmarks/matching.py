"""Times what code matching adds to `fit` at a synthetic site with 50,000 described codes, for a home with 4,000."""

import time
import tracemalloc

import numpy as np

from bundle.code_group import CodeGroup
from bundle.model import CodesSignal, HomeGroup
from site_adapter.clinical.code_systems import CODE_LISTS, load_code_list
from site_adapter.features.groups import GroupMatrix, build_indicator_matrix
from site_adapter.scoring.matching.weight_transfer import SiteCodes, transfer_weights

SITE_GROUPS = 50_000
HOME_GROUPS = 4_000  # the maximum in a bundle
NODES = 100_000
CODES_PER_NODE = 15
COLUMNS = 40
TOPICS = 24


def simulate_codes():
    """Return home's and the site's codes, with ICD-10-CM descriptions, which are long, similar and slow to compare."""
    rng = np.random.default_rng(0)
    texts = [
        line.split(maxsplit=1)[1]
        for line in rng.permutation(load_code_list(CODE_LISTS["icd10cm"]))[:SITE_GROUPS].tolist()
    ]
    frequency = 1 / (np.arange(SITE_GROUPS) + 20)
    frequency /= frequency.sum()
    groups = [
        HomeGroup(
            system="home",
            name=str(index),
            count=20 + 20 * int(frequency[index] * NODES * CODES_PER_NODE / 20),
            profile=rng.normal(0, 0.1, COLUMNS + 1).tolist(),
            weights={"event": rng.normal()},
            description=texts[index][:200],
            topics=rng.normal(size=TOPICS).tolist(),
            company=rng.normal(0, 0.1, TOPICS).tolist(),
        )
        for index in range(HOME_GROUPS)
    ]
    codes = np.append(np.arange(SITE_GROUPS), rng.choice(SITE_GROUPS, NODES * CODES_PER_NODE, p=frequency))
    names = [CodeGroup("own", str(index)) for index in range(SITE_GROUPS)]
    history = GroupMatrix(
        names, build_indicator_matrix(rng.integers(NODES, size=len(codes)), codes, (NODES, SITE_GROUPS))
    )
    descriptions = {group.label: text for group, text in zip(names, texts, strict=True)}
    site_codes = SiteCodes(
        history, descriptions, rng.normal(size=(NODES, COLUMNS)).astype("f4"), rng.normal(size=(NODES, 2))
    )
    return CodesSignal(nodes=NODES, groups=groups, centres={"event": 0.0}), site_codes


def time_matching():
    """Print the peak additional megabytes, the processor seconds and the wall seconds."""
    home, site_codes = simulate_codes()
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    transfer_weights(home, site_codes, [], {"event": 1.0})
    times = (time.process_time() - start_cpu_time, time.perf_counter() - start_time)
    tracemalloc.start()  # it slows the work, so memory is measured on a second run
    transfer_weights(home, site_codes, [], {"event": 1.0})
    print(tracemalloc.get_traced_memory()[1] / 1e6, *times)
