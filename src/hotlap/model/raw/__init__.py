"""Raw samples, such as text, tables, pictures and sound, and what turns them into a model's inputs."""
