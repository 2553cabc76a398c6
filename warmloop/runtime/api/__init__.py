"""One HTTP attempt, and what is known of the endpoint. Nothing here knows of a run."""
