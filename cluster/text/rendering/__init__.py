"""From a conversation to a prompt, through its chat template."""
