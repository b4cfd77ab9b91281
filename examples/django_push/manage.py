"""A site that pushes to a logged-in user from a management command.

python manage.py migrate && python manage.py createsuperuser && python manage.py runserver

Log in at http://127.0.0.1:8000/, and watch the page while a job runs in another process:

python manage.py report USERNAME "Monthly report"

A Python client gets the same user's messages:

python listen.py http://127.0.0.1:8000/ USERNAME
python manage.py notify USERNAME "Your report is ready"
"""

import os

from django.core.management import execute_from_command_line

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "notes.settings")
execute_from_command_line()
