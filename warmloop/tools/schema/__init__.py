"""A tool's JSON Schema: repairing it for the API, and checking arguments against it."""
