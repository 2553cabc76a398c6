"""What the next request holds. Each decision is logged before the request is rendered."""
