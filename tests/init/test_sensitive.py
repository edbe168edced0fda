"""Which names `cdc init` takes for secrets."""

from cdc_postgres.suggest.tables import is_secret_column, is_secret_table

SECRET_TEXT = """
    password Password PASSWORD passwd pwd user_pwd userpwd pw pw_hash pass user_pass smtp_pass passphrase password2
    password_encrypted encrypted_password passwordHash hashedpassword PasswordSalt password_hint pass_word salt
    passwort contraseña senha mot_de_passe пароль 密码 crypted_password old_passwords bcrypt_hash remember_digest
    secret client_secret clientsecret secretKey webhook_secret secret_answer security_answer SecurityStamp
    token api_token authtoken csrftoken refreshToken reset_password_token token_hash tokens id_token jwt bearer cookie
    api_key apikey APIKey api-key x_api_key ApiKeys private_key privkey private_key_pem ssh_key signing_key key_hash
    aws_access_key_id encryption_key license_key session_key session_data sessionid credentials google_creds
    totp_seed totpSeed otp otp_secret mfa_seed two_factor_recovery_codes 2fa_code backup_codes verification_code
    seed_phrase mnemonic connection_string database_url sentry_dsn slack_webhook_url authorization auth_header
    ssn SSN user_ssn ssn_last4 ssnEncrypted social_security_number socialSecurityNo national_id tax_id passport_no
    drivers_license_number nino aadhaar_number cpf mothers_maiden_name email_ciphertext encrypted_notes
    card_number cardnumber CardNo cc_num credit_card creditCardNumber pan cvv cvv2 card_cvc pin pin_hash
    iban bank_account account_number routing_number sort_code
"""
ORDINARY_TEXT = """
    author authors author_name authority authorized_by authorization_status keywords keyword key monkey turnkey hotkey
    sort_key cache_key idempotency_key public_key foreign_key s3_key api_key_id api_key_name api_version
    token_count token_type token_id token_name token_symbol tokenizer token_expires_at password_policy passwordless
    secretary secretariat secret_name passenger passage compass bypass boarding_pass pass_type passport_country
    hash content_hash commit_hash seed code zip_code country_code promo_code status_code number order_number
    card_type card_brand card_last4 credit_card_id cardinality company panel span spin pinned_post shipping pin_color
    lesson business classname session_title mfa_method otp_status cookie_policy salted_caramel basalt encoding
    email name phone title body description accountant account_name footprint hotpot destination using
"""
SECRET_TABLES = """
    sessions session django_session user_sessions UserSession spring_session_attributes tokens authtoken_token
    oauth_access_tokens personal_access_tokens oauth2_provider_refreshtoken oauth_access_grants AspNetUserTokens
    token_blacklist_outstandingtoken password_resets password_reset_tokens password_history api_keys ApiKey secrets
    user_credentials webauthn_credentials otp_totp_totpdevice otp_static_statictoken mfa_factors recovery_codes
"""
ORDINARY_TABLES = """
    users auth_user authors keywords keys monkeys training_sessions session_speakers token_transfers token_usage
    secretaries passengers password_policies country_codes promo_codes possessions cards accounts footprints
"""


def test_columns_are_told_by_name_however_it_is_spelt():
    assert [name for name in SECRET_TEXT.split() if not is_secret_column("users", name, "text")] == []
    assert [name for name in ORDINARY_TEXT.split() if is_secret_column("users", name, "text")] == []


def test_a_columns_type_and_table_count_too():
    secret = [
        ("users", "ssn", "integer"),
        ("users", "card_number", "numeric(19,0)"),
        ("users", "pin", "smallint"),
        ("users", "credentials", "jsonb"),
        ("users", "backup_codes", "text[]"),
        ("users", "password", "public.citext"),
        ("users", "api_key", "uuid"),
        ("authtoken_token", "key", "character varying(40)"),
        ("api_keys", "key", "text"),
        ("credit_cards", "number", "bigint"),
        ("bank_accounts", "number", "text"),
    ]
    ordinary = [
        ("users", "has_password", "boolean"),
        ("users", "password_changed", "timestamp with time zone"),
        ("chats", "prompt_tokens", "integer"),
        ("chats", "token_count", "bigint"),
        ("chats", "session_id", "uuid"),
        ("recipes", "salt", "numeric"),
        ("settings", "key", "text"),
        ("orders", "number", "text"),
        ("token_transfers", "hash", "text"),
    ]
    assert [each for each in secret if not is_secret_column(*each)] == []
    assert [each for each in ordinary if is_secret_column(*each)] == []


def test_tables_are_told_by_name():
    assert [name for name in SECRET_TABLES.split() if not is_secret_table(name)] == []
    assert [name for name in ORDINARY_TABLES.split() if is_secret_table(name)] == []
