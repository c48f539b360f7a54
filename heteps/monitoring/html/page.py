"""The report's page. It has no script and loads nothing, and its Content-Security-Policy forbids both."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from heteps.config.units import show_bytes
from heteps.monitoring.html import axes, charts
from heteps.monitoring.text import devices_text, rate_text, reason_text, traffic_text
from heteps.monitoring.verdict import speedup_text, verdict
from heteps.protocol.status import PHASES, Status

MOST_ROWS = 200


def draw(report: Status) -> bytes:
    environment = Environment(
        loader=PackageLoader("heteps.monitoring.html", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"bytes": show_bytes, "devices": devices_text, "rate": rate_text, "traffic": traffic_text}
    environment.filters |= {"count": "{:,}".format, "percent": "{:.0%}".format, "reason": reason_text}
    environment.globals |= {"axes": axes, "BOTTOM": charts.BOTTOM, "LANE": charts.LANE}
    epochs = report.epochs[-MOST_ROWS:]
    page = environment.get_template("page.html").render(
        report=report,
        verdict=verdict(report),
        figures=_figures(report),
        throughput=charts.throughput(report),
        loss=charts.loss(report),
        staleness=charts.staleness(report),
        timeline=charts.timeline(report),
        colours=charts.colours(report),
        epochs=epochs,
        logs=list(dict.fromkeys(name for epoch in epochs for name in epoch.logs if epoch.log(name) is not None)),
        phases=PHASES,
        most_rows=MOST_ROWS,
    )
    return page.encode(errors="replace")  # JSON can hold half of a surrogate pair


def _figures(report: Status) -> dict[str, str]:
    figures = {
        "Time": axes.duration(report.seconds),
        "Examples": f"{sum(worker.examples for worker in report.workers):,}",
    }
    if seconds := sum(epoch.seconds for epoch in report.epochs):
        figures["Rate in epochs"] = rate_text(sum(epoch.examples for epoch in report.epochs) / max(seconds, 1e-3))
    if report.speedup is not None:
        figures["Speed-up"] = speedup_text(report.speedup)
    for name in ("loss", "val_loss"):
        if last := next((epoch for epoch in reversed(report.epochs) if name in epoch.logs), None):
            figures[f"Last {name}"] = "not finite" if (value := last.log(name)) is None else f"{value:.4g}"
    figures["Refused pushes"] = f"{sum(report.refused.values()):,}"
    if report.lost_updates:
        figures["Lost updates"] = f"{report.lost_updates:,}"
    if report.checkpoints:
        figures["Checkpoints"] = f"{report.checkpoints.written:,}"
        figures["Rollbacks"] = f"{report.checkpoints.rollbacks:,}"
    return figures
