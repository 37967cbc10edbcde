"""A fit saved in format 2 predicts as it did, whatever the dtypes of its columns."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import plumbfit as pf

# y ~ day + I(time >= "2024-01-01 12:00+01:00") + (1 | dose), saved with its rows
FIXTURE = Path(__file__).parents[1] / "data" / "format2-categories.nc"
# The means of rows 9 to 12, as predicted by the release that saved the fixture
EXPECTED_MEANS = [1.150491368097855, 3.1562249286805346, 5.9503129071207805, 1.0030873932770814]


def test_date_and_float32_categories_and_zoned_literal(tmp_path):
    index = np.arange(48)
    data = {
        "time": pd.date_range("2024-01-01", periods=48, freq="h"),
        "day": pd.Categorical(pd.date_range("2024-01-09", periods=3)[index % 3]),
        "dose": pd.Categorical(np.float32([0.1, 0.2, 0.3, 0.4])[index % 4]),
    }
    loaded = pf.load(FIXTURE)
    loaded.save(tmp_path / "resaved.nc", rows=True)
    for fit in (loaded, pf.load(tmp_path / "resaved.nc")):
        for predictions in (fit.predict(), fit.predict(data)):
            assert_allclose(predictions["mean"].iloc[9:13], EXPECTED_MEANS)
