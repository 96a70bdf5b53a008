"""What any numerical package needs: errors, checks, compiled loops, progress and plug-ins."""
