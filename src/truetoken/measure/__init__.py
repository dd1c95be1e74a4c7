"""The measures that every front end offers. Each runs on a Service, and knows no front end."""
