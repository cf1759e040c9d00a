"""Sentences in other languages than English, said by Kokoro. They are model-written."""

# Locale, voice and text. The first four were tuned on.
SENTENCES = (
    ("es", "ef_dora", "Necesito cambiar mi cita para el martes por la mañana."),
    ("es", "em_alex", "Muchas gracias por su ayuda."),
    ("fr", "ff_siwis", "Je voudrais parler au médecin cet après-midi."),
    ("it", "im_nicola", "Il treno per Roma parte tra poco."),
    ("es", "em_santa", "Mi hija tiene fiebre desde anoche y no quiere comer."),
    ("es", "ef_dora", "¿Dónde está la farmacia?"),
    ("pt-BR", "pf_dora", "Eu gostaria de saber o resultado do meu exame."),
    ("it", "if_sara", "Non ho ancora ricevuto la vostra lettera."),
    ("fr", "ff_siwis", "Nous avons déménagé le mois dernier."),
    ("es", "em_alex", "El paquete llegó roto y quiero devolverlo."),
)
