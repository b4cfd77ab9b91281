from django.db import models


class Deposit(models.Model):
    owner = models.TextField()
    amount = models.IntegerField()
