"""The `clinmm` command."""

from clinmm.cli import check, encoder, evaluate, import_, knowledge, new, plan, predict, pretrain, report, simulate
from clinmm.runtime.terminal import command_line, run_and_exit

app = command_line("Train clinical models across hospitals, privately, and see how they do at one they never saw.")
app.command()(simulate.simulate)
app.command("import")(import_.import_)
app.command()(new.new)
app.command()(check.check)
app.command()(plan.plan)
app.command()(pretrain.pretrain)
app.command()(predict.predict)
app.command()(evaluate.evaluate)
app.command()(report.report)
app.command()(encoder.encoder)
app.command()(knowledge.knowledge)


def main() -> None:
    run_and_exit(app)
