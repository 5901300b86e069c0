"""What the agent learns from. Logs, scores and contexts always use the raw reward."""
