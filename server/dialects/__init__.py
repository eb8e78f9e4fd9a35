"""Each API as a thin translation: its body to a conversation, and events to its reply."""
