"""Running and tuning elsewhere: over ssh, adb or Samsung's device farm, or across a Ray cluster."""
