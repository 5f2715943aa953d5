from latentsurvey.cli import app

app(prog_name="latentsurvey")
