"""The report, read back as a browser would parse it."""

from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

import plumbfit as pf

SINE = pf.datasets.sine(40)


class Page(HTMLParser):
    def __init__(self, fit, folder, **options):
        super().__init__()
        self.tags, self.text, self.images = set(), "", {}
        fit.report(folder / "fit.html", **options)
        self.feed((folder / "fit.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert attributes.keys() <= {
            *("alt", "src", "class", "style", "open", "rowspan", "valign"),
            *("lang", "charset", "name", "content", "http-equiv"),
        }
        if "src" in attributes:
            svg = b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"))
            self.images[attributes["alt"]] = "".join(ElementTree.fromstring(svg).itertext())

    def handle_data(self, text):
        self.text += text


def test_a_sampled_fit_has_every_part(tmp_path):
    fit = pf.Model("t ~ gaussian(x, 2)", SINE).fit(draws=300, chains=2)
    page = Page(fit, tmp_path)
    for text in (*fit.verdict.lines(), fit.model.problem.priors, "r_hat", "divergences: 0"):
        assert text in page.text
    assert f"Log evidence: {fit.log_evidence:.2f}" in page.text
    assert len(page.images) == 6 and "cannot be drawn" not in page.text
    assert not page.tags & {"script", "link", "iframe", "a"}


def test_users_text_stays_text_and_findings_show(tmp_path):
    name, level = "<b>$x$", '"><script>時間</script>'
    data = SINE.assign(g=[level, "&amp;", "c", "d"] * 10).rename(columns={"x": name, "g": "<i>"})
    fit = pf.Model(f"t ~ `{name}` + (1 | `<i>`)", data.sort_values(name)).fit("ml")
    page = Page(fit, tmp_path)
    assert not page.tags & {"script", "b", "i"}
    assert level in page.text and "&amp;" in page.text and "uses no priors" in page.text
    assert level in page.images["The effects of <i>"] and name in page.images["The fitted curve"]
    assert f"Model check: {fit.check().findings['autocorrelation']}" in page.text
    assert "Note: the residuals" not in page.text


def test_the_answers_come_before_the_priors(tmp_path, curve):
    fit = pf.Model("log(y) ~ z + c", curve.assign(y=np.exp(curve.t))).fit("exact")
    text = Page(fit, tmp_path).text
    ratio = fit.differences("c", scale="response").loc["a / c", "mean"]
    parts = "R²", "Ratios of y between levels of c", f"{ratio:.3f}", "Weights", "Model and priors"
    places = [text.index(part) for part in parts]
    assert places == sorted(places)


def test_a_fit_without_rows_asks_for_them(tmp_path):
    model = pf.Model("t ~ powers(x, 3)", SINE[:20], alpha=0.01, beta=10)
    page = Page(model.fit("exact").update(SINE[20:]), tmp_path)
    assert "pass all 40 of them as data=" in page.text
    assert list(page.images) == ["The fitted curve"]
    assert "a prior has no rows" in Page(model.prior(), tmp_path).text


def test_a_wide_matrix_is_cut_short_and_says_so(tmp_path):
    Phi = np.random.default_rng(0).normal(size=(40, 600))
    fit = pf.Model.from_matrix(Phi[:20], SINE.t[:20], alpha=1, beta=1).fit("exact")
    page = Page(fit.update((Phi[20:], SINE.t[20:])), tmp_path, data=(Phi, SINE.t))
    assert "the first 500 of 600" in page.text and "40 of 600" in page.images["The weights"]
    assert "data=" not in page.text and len(page.images) == 2


def test_a_failure_leaves_the_old_page(tmp_path, monkeypatch):
    (path := tmp_path / "fit.html").write_text("old")
    monkeypatch.setattr(Figure, "draw", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pf.Model("t ~ x", SINE).fit("ml").report(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
