"""Progress, metric writers, system metrics and the HTML report."""
