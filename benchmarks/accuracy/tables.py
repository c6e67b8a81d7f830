"""Formats the results as the Markdown tables of docs/method.md."""

import numpy as np
import pandas as pd

from benchmarks.accuracy.measurement import ALLOGRAPH, UNDESCRIBED, StudyResult
from site_adapter.stats.inference import Z95, Estimate

# The alternatives of `evaluate`, by their names there.
_NO_GRAPH = "No graph"
_FEATURES_ALONE = "The patient's own features alone"
_GRAPH_ALONE = "The graph alone, without a term for codes"


def format_report(results: dict[str, StudyResult]) -> str:
    models = pd.concat({name: result.models for name, result in results.items()}, names=["study"]).reset_index("study")
    ablations = pd.concat({name: result.ablations for name, result in results.items()}, names=["study"]).reset_index(
        "study"
    )
    sizes = pd.DataFrame({name: result.sizes for name, result in results.items()}).map("{:,}".format)
    tables = {
        "Stays": sizes.reset_index(names=""),
        "Allograph against the best rival, as the mean AUROC of the studies": tabulate_best_baselines(models),
        "Every AUROC": _tabulate_aurocs(models),
        "What the graph adds to the AUROC, on all of the site's stays": _tabulate_graph_gains(ablations),
    }
    return "\n\n".join(f"{title}\n\n{_to_markdown(table)}" for title, table in tables.items())


def tabulate_best_baselines(models: pd.DataFrame) -> pd.DataFrame:
    """Compare Allograph with the baseline of highest mean AUROC, and in the last column with each study's best."""
    rows = []
    for situation, group in models.groupby("situation", sort=False):
        baselines = group[~group.model.isin([ALLOGRAPH, UNDESCRIBED])]
        name = baselines.groupby("model").auroc.mean().idxmax()
        best = baselines[baselines.model == name]
        leads = baselines.groupby("study").lead.min()
        rows.append(
            {
                "The site has": situation,
                ALLOGRAPH: f"{group.auroc[group.model == ALLOGRAPH].mean():.3f}",
                "Best rival": name,
                "Its AUROC": f"{best.auroc.mean():.3f}",
                "Lead (95% interval)": _format_mean(best.lead, best.error),
                "Least and greatest lead in a study": f"{leads.min():+z.3f}, {leads.max():+z.3f}",
            }
        )
    return pd.DataFrame(rows)


def _tabulate_aurocs(models: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for situation, group in models.groupby("situation", sort=False):
        table = group.pivot_table("auroc", "model", "study", sort=False).reindex(columns=models.study.unique())
        table["Mean"] = table.mean(axis=1, skipna=False)
        table = table.map("{:.3f}".format, na_action="ignore").fillna("")
        rows += [{"The site has": situation, "Model": model, **cells} for model, cells in table.iterrows()]
    # A baseline that is the same in several situations is shown only in the first.
    table = pd.DataFrame(rows)
    return table[(table.Model == ALLOGRAPH) | ~table.drop(columns="The site has").duplicated()]


def _tabulate_graph_gains(ablations: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for situation, group in ablations.groupby("situation", sort=False):
        gains = group.pivot_table("difference", "study", "alternative", sort=False)
        errors = group.assign(error=(group.high - group.low) / (2 * Z95)).pivot_table("error", "study", "alternative")
        # Where a site could use no term for codes, the whole model is the graph and the features.
        gains = gains.reindex(columns=[_NO_GRAPH, _FEATURES_ALONE, _GRAPH_ALONE])
        errors = errors.reindex(columns=gains.columns)
        full_gain = gains[_NO_GRAPH].fillna(gains[_FEATURES_ALONE])
        full_error = errors[_NO_GRAPH].fillna(errors[_FEATURES_ALONE])
        gain_over_features = gains[_FEATURES_ALONE] - gains[_GRAPH_ALONE].fillna(0)
        for added_to, gain, mean in (
            ("Features and codes", full_gain, _format_mean(full_gain, full_error)),
            ("Features alone", gain_over_features, f"{gain_over_features.mean():+z.3f}"),
        ):
            rows.append({"The site has": situation, "Added to": added_to, **gain.map("{:+z.3f}".format), "Mean": mean})
    return pd.DataFrame(rows)


def _format_mean(values: pd.Series, errors: pd.Series) -> str:
    """Format a mean whose interval reflects sampling error in the test stays, but not the choice of studies."""
    mean = Estimate(values.mean(), float(np.sqrt((errors**2).sum())) / len(errors))
    low, high = mean.interval
    return f"{mean.value:+z.3f} ({low:+z.3f} to {high:+z.3f})"


def _to_markdown(table: pd.DataFrame) -> str:
    rows = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
