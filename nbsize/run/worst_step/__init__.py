"""Finding the step of a job that needs the most memory."""
