//! The parsers of JAAS lines, stores, SASL tokens, keytabs and `krb5.conf`. Each gets the whole input.

pub fn run(data: &[u8]) {
    ferry_security::parse_as_everything(data);
}

pub fn seeds() -> Vec<Vec<u8>> {
    let protected_key = [&[0x30, 52, 0x30, 0, 4, 48][..], &[7; 48]].concat();
    let jks_entry =
        [&[0, 0, 0, 1, 0, 1, b'a'][..], &[0; 8], &[0, 0, 0, 54], &protected_key, &[0; 4]].concat();
    let keytab_entry = [&b"\0\x01\0\x01R\0\x01a"[..], &[0; 9], &[0, 17, 0, 16], &[7; 16]].concat();
    vec![
        br#"a.B required username="a\"b" debug=true;"#.into(),
        b"SCRAM-SHA-256=[name=a,salt=YQ==,saltedpassword=YQ==,iterations=4096]".into(),
        b"n,a=user,n=user,r=abc,tokenauth=false".into(),
        b"c=biws,r=abc,s=YQ==,i=4096,p=YQ==".into(),
        b"n,,\x01auth=Bearer a.b.c\x01\x01".into(),
        br"RULE:^CN=(.*?),O=a\/b$/$1/L,DEFAULT".into(),
        br#"KafkaServer { a.B required user_a="b"; }; /* c */"#.into(),
        br"RULE:[1:$1@$0](.*@R)s/@.*//gL,DEFAULT".into(),
        b"[realms]\nR = {\nkdc = a:88\n}".into(),
        [&[0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2, 0, 0, 0, 1][..], &jks_entry, &[0; 20]].concat(),
        vec![
            0x30, 0x80, 2, 1, 3, 0x30, 0x80, 6, 1, 42, 0xa0, 0x80, 0x24, 0x80, 4, 2, 0x30, 0, 0, 0,
            0, 0, 0, 0, 0, 0,
        ],
        [&[5, 2, 0, 0, 0, 37][..], &keytab_entry].concat(),
        [&[5, 4, 1, 0xff, 0, 12][..], &[0; 26]].concat(),
    ]
}
