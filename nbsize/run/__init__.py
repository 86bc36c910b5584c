"""Running steps on a copy of the model, and gathering what all the runs of one call show."""
