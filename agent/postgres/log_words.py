"""The labels in PostgreSQL's log, in the languages that `lc_messages` can choose."""
# ruff: noqa: RUF001, E501

_TRANSLATIONS = {
    "DEBUG": "НАЛАГОДЖЕННЯ|ОТЛАДКА|გამართვა|调试|除錯|디버그",
    "LOG": "LOGG|ЗАПИСУВАННЯ|СООБЩЕНИЕ|ჟურნალი|日志|日誌|로그",
    "INFO": "ІНФОРМАЦІЯ|ИНФОРМАЦИЯ|ინფორმაცია|信息|資訊|정보",
    "NOTICE": "HINWEIS|NOTIFICA|NOTIS|ЗАМЕЧАНИЕ|ПОВІДОМЛЕННЯ|注意|알림",
    "WARNING": "ATTENTION|ATTENZIONE|VARNING|WARNUNG|ПОПЕРЕДЖЕННЯ|ПРЕДУПРЕЖДЕНИЕ|გაფრთხილება|警告|경고",
    "ERROR": "ERREUR|ERRORE|FEHLER|FEL|ОШИБКА|ПОМИЛКА|შეცდომა|錯誤|错误|오류",
    "FATAL": "FATALE|FATALT|ВАЖНО|ФАТАЛЬНО|ფატალური|致命錯誤|致命错误|치명적오류",
    "PANIC": "PANICO|PANIK|ПАНІКА|ПАНИКА|პანიკა|嚴重錯誤|灾难性错误|손상",
    "DETAIL": "DETALJ|DETALLE|DETTAGLI|DÉTAIL|ВІДОМОСТІ|ПОДРОБНОСТИ|დეტალები|詳情|詳細|详情|상세정보",
    "HINT": "ASTUCE|SUGGERIMENTO|TIPP|TIPS|ПОДСКАЗКА|УКАЗІВКА|მინიშნება|ヒント|提示|힌트",
    "QUERY": "ANFRAGE|CONSULTA|FRÅGA|REQUÊTE|ЗАПИТ|ЗАПРОС|მოთხოვნა|問い合わせ|查詢|查询",
    "CONTEXT": "CONTESTO|CONTEXTE|CONTEXTO|KONTEXT|ZUSAMMENHANG|КОНТЕКСТ|კონტექსტი|上下文|文脈|내용",
    "LOCATION": "EMPLACEMENT|ORT|PLATS|POSIZIONE|UBICACIÓN|РОЗТАШУВАННЯ|მდებარეობა|位置|場所",
    "STATEMENT": "ANWEISUNG|INSTRUCTION|ISTRUZIONE|SATS|SENTENCIA|ІНСТРУКЦІЯ|ОПЕРАТОР|ოპერატორი|文|语句|陳述式|명령 구문",
}
_ENGLISH = {word: label for label, words in _TRANSLATIONS.items() for word in (label, *words.split("|"))}
UNKNOWN = frozenset(
    f"[{word}]"
    for word in "unknown desconocido inconnu okänd sconosciuto unbekannt н/д უცნობი 不明 未知 알수없음".split()  # noqa: SIM905
)


def english_label(label: str, sqlstate: str = "00000") -> str:
    """In any other language or encoding, the SQLSTATE still tells errors and warnings from the rest."""
    if known := _ENGLISH.get(label.strip()):
        return known
    return {"00": "LOG", "01": "WARNING", "02": "WARNING"}.get(sqlstate[:2], "ERROR")
