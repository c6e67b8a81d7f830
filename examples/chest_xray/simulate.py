"""Writes two synthetic hospitals under branched/. Each image is two dark fields, hazier in sicker patients."""

from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from PIL import Image

from bundle_builder.demo.synthetic import Hospital, simulate


def add_images(hospital: Hospital, directory: Path, seed: int, size: int = 128) -> dict[str, pd.DataFrame]:
    """Write the images under `directory`, and return the hospital's tables with `images` and deaths added."""
    rng, stays = np.random.default_rng(seed), hospital.stays
    dies = (stays.deteriorated == 1) & ~stays.patient_id.duplicated(keep="last")
    stays = stays.assign(died_at=stays.discharged_at.where(dies))
    rows = stays.loc[stays.index.repeat(rng.poisson(2, len(stays)))].reset_index(drop=True)
    time = (rows.admitted_at + (rows.discharged_at - rows.admitted_at) * rng.uniform(0.02, 0.98, len(rows))).dt.floor(
        "min"
    )
    days_left = (rows.discharged_at - time) / pd.Timedelta(days=1)
    haze = 0.1 + 0.25 * rows.died_at.notna() + rng.normal(0, 0.12, len(rows))
    width = 0.12 + 0.01 * days_left.clip(upper=6) + rng.normal(0, 0.015, len(rows))
    y, x = np.mgrid[:size, :size] / size
    images = pd.DataFrame({"patient_id": rows.patient_id, "stay_id": rows.stay_id, "time": time})
    images["path"] = [f"films/{index:05}.png" for index in images.index]
    (directory / "films").mkdir(parents=True, exist_ok=True)
    for path, image_haze, field_width in zip(images.path, haze, width, strict=True):
        fields = np.exp(-((((np.abs(x - 0.5) - 0.23) / field_width) ** 2 + ((y - 0.5) / 0.33) ** 2) ** 2))
        brightness = 0.85 - fields * (0.7 - 1.5 * image_haze * y) + rng.normal(0, 0.02, fields.shape)
        Image.fromarray((255 * brightness.clip(0, 1)).astype(np.uint8)).save(directory / path)
    return hospital.tables | {"stays": stays, "images": images}


if __name__ == "__main__":
    for seed, (name, stays) in enumerate({"synthetic_home": 600, "synthetic_site": 300}.items()):
        directory = Path("branched", name)
        tables = add_images(simulate(stays, seed), directory, seed)
        for table, rows in tables.items():
            rows.to_parquet(directory / f"{table}.parquet")
        site = {
            "timezone": "UTC",
            "extract_end": "2025-06-30",
            "tables": {table: f"{table}.parquet" for table in tables},
        }
        (directory / "site.yaml").write_text(yaml.safe_dump(site))
